"""Conversion of the headers of predictor formats 1 to 3 to the current format. It runs once, at load."""

from typing import Any

import numpy as np

# Formats 1 to 3 store no search bounds. These were theirs, for the denoisers whose bounds have changed since.
HUBER_BOUNDS = {"delta": np.log10([0.1, 3.6]).tolist(), "lam": np.log10([0.004, 0.6]).tolist()}
LEGACY_BOUNDS = {"huber-tv-admm": HUBER_BOUNDS, "huber-tgv-120": HUBER_BOUNDS | {"gamma": [1, 2]}}


def migrate_header(header: dict[str, Any], version: int) -> None:
    """Update a header of format `version` < 4 in place."""
    for model in [header, *header.setdefault("specialists", [])]:
        ranges = {name: bounds for name, bounds in LEGACY_BOUNDS.items() if name in dict(model["known"])}
        model["blueprint"]["vocabulary"] = {"terms": {}, "ranges": ranges}
    for adapter in header.setdefault("adapters", {}).values():
        adapter["ignores_bound_values"] = True
        if version == 1:  # format 1 lacks the two contrast features
            adapter["centre"] += [0, 0]
            adapter["weights"] += [[0] * len(adapter["weights"][0])] * 2
