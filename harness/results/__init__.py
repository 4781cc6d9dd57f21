"""Verdict records and their files."""

from harness.results.verdict import Check, Finding, JobResult, RankVerdict, Status, Summary

__all__ = ["Check", "Finding", "JobResult", "RankVerdict", "Status", "Summary"]
