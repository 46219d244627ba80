"""Every private name of torch that the harness relies on. Those of pytest are in workloads/pytest/patches.py."""
