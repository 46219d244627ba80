"""Sees the collectives that a process issues, and writes them to its journal. It never alters one."""
