"""The commands on a run's PATH that record a call, and then behave as the real ones."""
