"""What any program needs: time, errors, text, settings, threads and helper processes."""
