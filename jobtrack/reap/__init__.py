"""Chooses runs, ends what they own, and writes the result down."""
