"""A run's Slurm jobs."""
