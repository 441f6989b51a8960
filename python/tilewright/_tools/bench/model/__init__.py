"""The `model` and `scaling` suites, which time whole models."""
