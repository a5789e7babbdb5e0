"""Recomputes the stored scores of a sample of test images."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from hyperdn_lib.data.datasets import Crop
from hyperdn_lib.noise.models import NOISES
from hyperdn_lib.predictor.trained_model import TrainedModel
from hyperdn_lib.search.labels import LabelSet, compute_label
from hyperdn_lib.study import evaluation
from hyperdn_lib.study.verification.rebuilding import rebuild_selector, rebuild_source
from hyperdn_lib.study.verification.records import CROP_COLUMNS
from hyperdn_lib.utils.rng import make_rng

TOLERANCE_DB = 0.005
ORACLE_SEARCH, SELECTION, SOLVE = "oracle search", "selection and solve", "solve at stored parameters"


class Check(NamedTuple):
    """A committed number beside its recomputed value."""

    quantity: str
    committed: float
    recomputed: float
    tolerance: float = TOLERANCE_DB

    @property
    def is_match(self) -> bool:
        return bool(abs(self.committed - self.recomputed) <= self.tolerance)


@dataclass
class Sampler:
    """Recomputes `image_count` images of each row. Results are memoised, because tables share rows and oracles."""

    models: dict[str, TrainedModel]
    image_count: int = 1
    labels: dict[tuple, LabelSet] = field(default_factory=dict)
    psnrs: dict[tuple, float] = field(default_factory=dict)

    def choose_images(self, records: pd.DataFrame) -> list[int]:
        """Return image indices in a fixed random order, in which the half with the cheaper oracles comes first."""
        costs = records.groupby("image")["oracle_seconds"].first().astype("float32")
        shuffled = costs.iloc[make_rng("verify").permutation(len(costs))]
        return list((shuffled > costs.median()).sort_values(kind="stable").index[: self.image_count])

    def recompute_label(self, record: dict[Any, Any]) -> LabelSet:
        """Run the oracle search on the record's image."""
        key = record["source"], Crop(*(record[name] for name in CROP_COLUMNS)), record["noise_seed"]
        if key not in self.labels:
            source = rebuild_source(record["source"])
            self.labels[key] = LabelSet(source, pd.DataFrame([compute_label(source, *key[1:])]))
        return self.labels[key]

    def recompute_psnr(self, record: dict[Any, Any], select: Any) -> float:
        """Score `select` on the record's image, as `evaluate_selectors` did."""
        label, use_curves = self.recompute_label(record), record["scoring"] == "interpolated"
        key = id(label), use_curves, str(record.get("selector")), str(record.get("params"))
        if key not in self.psnrs:
            run = partial(evaluation.run_selector, evaluation.ParameterSelector(record["method"], select))
            self.psnrs[key] = evaluation.score_image(label, run, use_curves)["psnr"]
        return self.psnrs[key]

    def find_selector(self, records: list[dict[Any, Any]]) -> tuple[str, dict[Any, Any], Any] | None:
        """Return the strongest available check of one image: its name, the seed's record, and a `select` function."""
        for record in records:
            if isinstance(text := record.get("selector"), str) and (select := rebuild_selector(text, self.models)):
                return SELECTION, record, select
        record = records[-1]
        if isinstance(record.get("params"), str) and record["scoring"] != "tuned":  # `hd.tune` forms its own image
            return SOLVE, record, lambda sample, source: json.loads(record["params"])
        return None

    def check_row(self, records: pd.DataFrame) -> Iterator[Check]:
        """Yield the oracle's PSNR of each sampled image, and the method's if it can be recomputed."""
        if json.loads(records["source"].iloc[0])["noise"] not in NOISES:  # its code stands only in a notebook
            return
        for image in self.choose_images(records):
            by_seed = records[records["image"] == image].to_dict("records")
            photo, oracle = by_seed[0]["photo"], self.recompute_label(by_seed[0]).rows[0]["psnr"]
            yield Check(f"{ORACLE_SEARCH}, {photo}", by_seed[0]["oracle"], oracle)
            if found := self.find_selector(by_seed):
                name, record, select = found
                yield Check(
                    f"{name}, seed {record['seed']}, {photo}", record["psnr"], self.recompute_psnr(record, select)
                )
