"""Finding and cancelling the Slurm jobs of a run."""
