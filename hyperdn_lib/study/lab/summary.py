"""The table of a comparison, and the number of seeds that an undecided comparison would need."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.study.intervals import compute_difference_interval, compute_influence

BASELINE = "baseline"  # the baseline's value in the column `variant`
POWER = 0.8  # the probability with which a planned run detects the effect
MAX_SEED_COUNT = 1000

Gaps = Mapping[str, Mapping[str, Array]]  # variant → test set → gaps in dB, as seeds × crops


def tabulate_comparison(gaps: Gaps, photos: Mapping[str, Array], label_counts: Mapping[str, int]) -> pd.DataFrame:
    """Return one row for each variant and test set. `photos` names each test crop's photograph."""
    rows = []
    for test_set in photos:
        for variant, variant_gaps in gaps.items():
            values = variant_gaps[test_set]
            difference = compute_difference_interval(values, gaps[BASELINE][test_set], photos[test_set])
            rows.append(
                {
                    "variant": variant,
                    "test_set": test_set,
                    "gap_db": values.mean(),
                    "difference_db": difference.estimate,
                    "ci_lower_db": difference.lower,
                    "ci_upper_db": difference.upper,
                    "seed_count": len(values),
                    "label_count": label_counts[variant],
                }
            )
    return pd.DataFrame(rows)


def compute_detectable_effects(differences: Array, photos: Array) -> dict[int, float]:
    """Map each number of seeds to the smallest true difference that its 95% interval would detect with `POWER`.

    `differences` holds a pilot run's paired differences, as seeds × crops. The variance between photographs has two
    parts: one that all seeds share, which more seeds cannot reduce, and one that differs from seed to seed.
    """
    pilot_count, seed_counts = len(differences), np.arange(2, MAX_SEED_COUNT + 1)
    photo_variance, seed_variance = compute_influence(differences, photos).compute_variances()
    residuals = differences - differences.mean(axis=0)
    interaction = sum(compute_influence(row[None], photos).compute_variances()[0] for row in residuals) / (
        pilot_count - 1
    )
    photo_variances = max(photo_variance - interaction / pilot_count, 0) + interaction / seed_counts
    seed_variances = seed_variance * pilot_count / seed_counts
    variances = np.maximum(photo_variances + seed_variances, np.finfo(float).tiny ** 0.25)
    # Satterthwaite's degrees of freedom, as in the interval itself.
    inverse_freedom = photo_variances**2 / (len(set(photos)) - 1) + seed_variances**2 / (seed_counts - 1)
    freedom = variances**2 / np.maximum(inverse_freedom, np.finfo(float).tiny)
    effects = (stdtrit(freedom, 0.975) + stdtrit(freedom, POWER)) * np.sqrt(variances)
    return dict(zip(seed_counts.tolist(), effects.tolist(), strict=True))


def format_duration(seconds: float) -> str:
    """Round a duration to a suitable unit.

    >>> format_duration(0.2), format_duration(200), format_duration(9000)
    ('1 s', '3 min', '2.5 h')
    """
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def describe_required_seeds(differences: Array, photos: Array, effect_db: float, seconds_per_seed: float) -> str:
    """Say how many seeds would detect a true difference of `effect_db`, and how long the additional ones take."""
    if not differences.any():
        return "Its gaps equal the baseline's on every crop, so the change has no effect."
    effects = compute_detectable_effects(differences, photos)
    required = next((count for count, effect in effects.items() if effect <= effect_db), None)
    if required is None:
        return (
            f"Even {MAX_SEED_COUNT:,} seeds would not detect a difference of {effect_db:g} dB on these "
            f"{len(set(photos))} photographs; they would detect {effects[MAX_SEED_COUNT]:.2g} dB."
        )
    if required <= len(differences):
        return f"These {len(differences)} seeds are enough to detect a difference of {effect_db:g} dB."
    duration = format_duration((required - len(differences)) * seconds_per_seed)
    return f"Detecting a difference of {effect_db:g} dB needs seed_count={required}, which takes about {duration} more."
