"""Deferred commands."""
