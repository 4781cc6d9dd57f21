"""The listeners of `resume`."""
