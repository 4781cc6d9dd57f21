workload: {steps: 3}
checks: [finite]
faults: [{kind: nan, rank: 1, step: 2}]
