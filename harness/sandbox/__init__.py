"""Keeps a script from changing the user's files: by an overlay, or else by a mirror of their folders and Landlock.

The launcher sets it up, and the ranks enter it.
"""
