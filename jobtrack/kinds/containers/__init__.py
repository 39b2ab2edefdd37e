"""Containers of Docker and podman, and their networks."""
