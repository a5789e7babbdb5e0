"""Blind denoising: classify the noise, choose a denoiser, and predict its parameters."""
