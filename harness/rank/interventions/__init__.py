"""Instruments that change what the script computes."""
