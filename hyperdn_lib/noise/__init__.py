"""Noise: its synthesis, and the estimation of its level from a noisy image."""
