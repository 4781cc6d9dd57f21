# Each way to split a model, held against the unsplit model in one process.
name: model-parallel
world_size: [2, 4]      # the model split alone, and combined with data parallelism
model_parallel_size: 2  # the world becomes a data x model mesh: 1 x 2, and 2 x 2
strategy: [fsdp, tensor, spatial]  # fsdp and tensor train mlp; spatial splits convnet's images by rows
workload: {steps: 8}
checks:
  - parity    # loss, gradients and weights; for spatial also outputs and input gradients
  - replicas  # ranks that hold the same shard hold the same bits
