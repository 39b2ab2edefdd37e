"""What a run has left on hosts that it reached with ssh."""
