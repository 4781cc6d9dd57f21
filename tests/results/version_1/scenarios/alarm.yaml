world_size: 3
workload: {steps: 3}
checks: [replicas]
faults: [{kind: bitflip, rank: 1, step: 2}]
expect: {fail: replicas, rank: 1}
