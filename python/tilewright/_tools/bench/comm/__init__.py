"""The `comm` suite. It runs in ranks of its own, which `jobs` starts."""
