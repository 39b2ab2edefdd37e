"""Slurm jobs: their IDs, one client with three backends, their capture, and the nodes and login hosts."""
