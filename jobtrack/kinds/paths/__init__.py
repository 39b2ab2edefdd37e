"""Recorded files and directories, and a run's own TMPDIR."""
