"""The built-in training scripts. `shapes` describes them without importing torch; `train` runs them."""
