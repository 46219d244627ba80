"""What runs inside a rank: pytest's own protocol for the test, with a process group around it."""
