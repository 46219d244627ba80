"""pytest as a workload: a marked test is a job, and its verdict is that test's report. Only this imports pytest."""
