"""The paper's method. Reading order: conditioning, encoders, heads, network, dataset, losses, training."""
