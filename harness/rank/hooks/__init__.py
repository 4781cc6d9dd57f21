"""Patches torch once, and tells the instruments what an unmodified training script does. Start with `observer.py`."""
