"""A run's processes on this host, with the GPUs, ports and shared memory that they hold."""
