"""`hyperdn verify`: checks saved tables of gaps against the current code, without training."""
