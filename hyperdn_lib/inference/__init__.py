"""The `Predictor` that users hold, its adapters, and its file format."""
