"""Talks to Slurm. It knows nothing of runs."""
