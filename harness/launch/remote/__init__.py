"""Nodes at the far end of a connection: an agent on each, and the node group that the judge steers them through."""
