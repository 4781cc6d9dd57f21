# Proves that the alarm rings: the job passes only if the loss of node 1 is noticed.
#
# harness examples/containers/lose-a-node.yaml --launcher docker
world_size: 4
nodes: 2
image: distributed-harness:cpu
checks: [replicas]
faults:
  - {kind: stop_node, node: 1, step: 3}  # or partition, which cuts it off from the network
expect: {fail: liveness, rank: 2}        # ranks 2 and 3 are on node 1
