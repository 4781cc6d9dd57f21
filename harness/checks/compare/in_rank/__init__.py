"""The parts of `compare` that run in the ranks."""
