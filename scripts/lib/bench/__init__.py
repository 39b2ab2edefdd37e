"""The benchmark. Each pair is measured in the same run."""
