"""Finding, describing and ending the processes of a run."""
