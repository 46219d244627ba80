"""Suites that start their own processes, which --harness-adopt starts warm."""
