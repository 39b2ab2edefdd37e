"""Processes as the kernel shows them. It knows nothing of runs."""
