"""Says whether a distributed PyTorch set-up is right, and where it first goes wrong."""
