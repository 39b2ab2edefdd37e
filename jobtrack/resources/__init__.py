"""What a process or a container holds: GPU memory, shared memory, and the connections of its clients."""
