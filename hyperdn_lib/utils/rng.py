"""Reproducible random number generators."""

import zlib

import numpy as np


def make_rng(*seed_parts: object) -> np.random.Generator:
    """Return a generator that is seeded only by the string forms of `seed_parts`."""
    return np.random.default_rng([zlib.crc32(str(part).encode()) for part in seed_parts])
