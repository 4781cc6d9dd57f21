# Checks your project with its own packages. Copy this file and harness.Dockerfile beside your requirements.txt.
#
# Once, in the harness's repository:  docker compose build harness
# Then, in your project:              docker compose run --rm harness check train.py
services:
  harness:
    build:
      context: .
      dockerfile: harness.Dockerfile
      network: ${BUILD_NETWORK:-default}
    pull_policy: build
    init: true
    shm_size: 2gb
    volumes:
      - .:/work
