"""What the tests, the demo, the benchmark and the soak share."""
