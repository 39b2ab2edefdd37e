"""Other hosts, reached with ssh: its command lines, and a shell at the far end."""
