"""What a process or a container holds: GPU memory and shared memory."""
