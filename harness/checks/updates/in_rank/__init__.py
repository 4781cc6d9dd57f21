"""The listeners of `updates`."""
