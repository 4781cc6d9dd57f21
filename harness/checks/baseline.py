"""`--baseline`: compares a job with its earlier result."""
