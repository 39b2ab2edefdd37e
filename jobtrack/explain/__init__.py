"""The commands that only answer a question."""
