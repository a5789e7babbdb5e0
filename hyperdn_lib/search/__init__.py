"""Parameter search: the oracle and its labels, and tuning without a clean image."""
