"""Runs inside a real job. It never raises into the job, issues a collective, or waits for a GPU or the monitor."""
