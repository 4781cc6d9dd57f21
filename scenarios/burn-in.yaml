# Keeps every device and link busy, with new inputs in each round, and stops at the first failure.
#
# harness scenarios/burn-in.yaml --duration 24h
name: burn-in
world_size: auto
backend: auto
duration: 1h
workload: {name: transformer, steps: 10}
checks:
  - compute: {seconds: 20}  # of checked matrix products, so that the devices heat up
  - hosts                   # straight after that, while throttling would show
  - links
  - all_reduce
  - replicas
  - throughput
