"""Docker and podman: their command lines, and a client for each. It knows nothing of runs."""
