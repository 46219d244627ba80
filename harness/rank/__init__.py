"""What runs inside a rank: the loop that takes jobs, and the process group and isolation around each."""
