"""From what the ranks did to one verdict. Pure functions over plain data: no torch, no processes."""
