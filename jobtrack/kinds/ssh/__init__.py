"""Hosts that a run reaches with ssh: its command lines, a shell at the far end, and what the run has left there."""
