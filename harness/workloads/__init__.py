"""The kinds of thing that the harness runs. Each turns its own kind into jobs, and their verdicts into a report."""
