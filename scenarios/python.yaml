# A function of your own, on every rank. An assertion fails it, and a returned dict becomes its metrics.
name: python
world_size: [2, 3]
checks:
  - python: ../examples/own_check.py:gradients_are_averaged  # the path is relative to this file
