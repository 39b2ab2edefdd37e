"""Clean-up that needs no after_script."""
