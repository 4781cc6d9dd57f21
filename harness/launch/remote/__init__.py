"""Nodes at the far end of a line: an agent on each, and the fleet that the judge steers them through."""
