"""The ablation lab: trains variants of the predictor on frozen image features, and compares them seed by seed."""
