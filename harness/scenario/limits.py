"""Bounds that are far above real use, so that a runaway scenario is refused at once. docs/limits.md lists them."""

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias expanded
MAX_CHARACTERS = 4 * 1024 * 1024  # likewise
MAX_JOBS = 4096  # of one scenario, before `exclude`
MAX_RANKS_PER_NODE = 256
MAX_WORLD_SIZE = 65_536
MAX_STEPS = 1_000_000
MAX_ELEMENTS = 2**36  # in the weights of a built-in workload, or in one layer's output for a batch
MAX_SECONDS = 7 * 24 * 3600
