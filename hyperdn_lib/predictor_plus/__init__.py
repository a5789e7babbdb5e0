"""`hyperdn+`: networks on noise statistics, losses in dB, and labels composed for noise mixtures."""
