"""The pytest session that reports: it plans cases, hands them to ranks and logs the verdicts."""
