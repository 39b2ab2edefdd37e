"""What each reap has found, kept after its run has left the ledger."""
