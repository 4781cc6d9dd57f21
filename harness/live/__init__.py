"""`harness monitor` and `harness diagnose`, which examine a real job that the user's own launcher runs."""
