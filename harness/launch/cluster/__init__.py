"""torchrun or Slurm starts the same command on every node. Node 0 judges, and the others do as it asks."""
