"""Instruments that only read. Any number of them share one run."""
