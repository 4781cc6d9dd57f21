# Proves that the alarms ring. Each job injects a fault, and passes only if the right check names the right rank.
name: kill
world_size: 3
faults: [{kind: kill, rank: 1, step: 3}]  # SIGKILL, as from the kernel when memory runs out
checks: [liveness]
expect: {fail: liveness, rank: 1}
---
name: hang
world_size: 3
timeout: 5s
faults: [{kind: hang, rank: 2, step: 4}]
checks: [liveness]
expect: {fail: liveness, rank: 2}
---
name: slow
world_size: 3
workload: {name: mlp, steps: 12}
faults: [{kind: slow, rank: 0, step: 5}]  # a quarter of a second more in each step from this one on
checks: [throughput]
expect: {fail: throughput, rank: 0}
---
name: bitflip
world_size: 3  # two ranks can tell that they differ, but not which is wrong
faults: [{kind: bitflip, rank: 1, step: 5}]  # the lowest bit of one weight
checks: [replicas]
expect: {fail: replicas, rank: 1}
---
name: nan
world_size: 3
faults: [{kind: nan, rank: 2, step: 2}]  # in one element of a gradient
checks: [finite]
expect: {fail: finite, rank: 2}
---
name: corrupt
world_size: 2  # known answers need no majority
faults: [{kind: corrupt, rank: 1}]  # one element of each matrix product and convolution
checks: [compute]
expect: {fail: compute, rank: 1}
---
name: slow-link
world_size: 3  # two ranks have one link, and nothing to compare it with
faults: [{kind: slow_link, rank: 0, peer: 2}]  # 20 ms more for each message between them
checks: [links]
expect: {fail: links, rank: 2}
