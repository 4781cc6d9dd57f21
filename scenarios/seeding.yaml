# Random streams repeat from run to run, differ where they must, and agree where they must.
name: seeding
seed: 42
world_size: 4
strategy: tensor
model_parallel_size: 2  # ranks 0 and 1 hold one model and must draw alike; so must 2 and 3, but other values
checks:
  - seeding: {workers: 2, epochs: 2}  # each loader worker needs a new stream in each epoch
