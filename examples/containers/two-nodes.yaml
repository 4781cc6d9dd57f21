# docker compose build harness
# harness examples/containers/two-nodes.yaml --launcher docker
world_size: 4
nodes: 2                        # a container each, with two ranks in it
image: distributed-harness:cpu  # the default; a list compares images
checks: [all_reduce, parity, throughput]
