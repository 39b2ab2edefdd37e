"""The sorts of thing that a run can own. Each can look, end and confirm."""
