"""`hd.adapt`: extending a trained predictor to a new denoiser from a few images."""
