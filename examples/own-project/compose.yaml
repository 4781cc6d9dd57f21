# Checks your project with its own packages. Copy this file beside your requirements.txt.
#
# Once, in the harness's repository:  docker compose build harness
# Then, in your project:              docker compose run --rm harness check train.py
services:
  harness:
    build:
      context: .
      network: ${BUILD_NETWORK:-default}
      # For GPUs, start from distributed-harness:cuda, and copy `ulimits` and `deploy` from the harness's compose.yaml.
      dockerfile_inline: |
        FROM distributed-harness:cpu
        COPY requirements.txt *.whl /opt/project/
        RUN cd /opt/project && python3 -m pip install --no-cache-dir --break-system-packages -r requirements.txt
    pull_policy: build
    init: true
    shm_size: 2gb
    volumes:
      - .:/work
