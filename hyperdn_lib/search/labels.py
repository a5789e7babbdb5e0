"""Oracle labels, and the sources that they come from.

A label stores no pixels. It stores a crop and a seed, from which its noisy image is regenerated, and a checksum of
that image.
"""

import re
import time
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hyperdn_lib.data.datasets import Crop, get_short_name
from hyperdn_lib.denoisers import L2_TV, get_denoiser
from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.image.conversion import Array, to_float32, to_uint8
from hyperdn_lib.image.metrics import Metric, get_metric_name, resolve_metric
from hyperdn_lib.noise.base import OBSERVED_LEVELS, Noise, NoisySample
from hyperdn_lib.noise.models import add_noise, compress_jpeg, get_noise
from hyperdn_lib.search.oracle import search_oracle
from hyperdn_lib.utils.cache_keys import hash_settings
from hyperdn_lib.utils.rng import make_rng

STEPS_PER_DB = 500  # PSNR surfaces are stored as uint16, in steps of 1/500 dB
LABEL_COLUMNS = {field.name for field in fields(Crop)} | {
    "seed",
    "check",
    "psnr",
    "surface",
    "metric",
    "score",
    "seconds",
}


@dataclass(frozen=True)
class Source:
    """A distribution of labelled images: a denoiser, a noise, and a data set of clean images."""

    denoiser: str | Denoiser
    noise: str | Noise
    dataset: str
    size: int = 96  # side of a crop in pixels; 0 selects whole photographs
    scales: tuple[float, float] = (1, 1)  # range of the factor by which crops are resized
    wide: bool = False  # imitate real files: some grey, regraded or 8-bit images, and wider ranges of noise levels
    tol: float = 1e-3  # solver tolerance near the optimum
    precision: float = 0.003  # precision of the oracle search, in dB
    eight_bit: bool = False  # clip and round the noisy image to 8 bits
    grey: bool = False
    metric: str | Metric = "psnr"  # the metric that the labels maximise

    @property
    def resolved_denoiser(self) -> Denoiser:
        return get_denoiser(self.denoiser)

    @property
    def resolved_noise(self) -> Noise:
        return get_noise(self.noise)

    @cached_property
    def noise_id(self) -> str:
        """The part of `name` that identifies the noise. Two different noises never share it."""
        side = self.size or 96
        return self.resolved_noise.make_file_name((side, side) if self.grey else (side, side, 3))

    @property
    def name(self) -> str:
        """The stem of this source's label file."""
        suffixes = {"wide": self.wide, "8bit": self.eight_bit, "grey": self.grey}
        suffixes[re.sub(r"\W+", "-", get_metric_name(self.metric)).strip("-")] = self.metric != "psnr"
        parts = [self.resolved_denoiser.name, self.noise_id, get_short_name(self.dataset), str(self.size or "whole")]
        return "_".join(parts + [suffix for suffix, applies in suffixes.items() if applies])

    @property
    def settings(self) -> dict[str, Any]:
        """Everything except code that determines the labels. Label files store this dictionary."""
        return {
            "name": self.name,
            "numbers": [float(value) for value in (*self.scales, self.tol, self.precision)],
            "slots": [
                [each.name, each.scale, each.relative_to, each.tie_break_penalty, [f"{v:.6g}" for v in each.grid]]
                for each in self.resolved_denoiser.space.hyperparameters
            ],
            "denoiser": {name: Path(str(value)).name for name, value in self.resolved_denoiser.settings.items()},
        }

    def __cache_key__(self) -> Any:
        return self.resolved_denoiser, self.resolved_noise, self.settings, self.metric, type(self).make_sample

    def make_sample(self, crop: Crop, seed: str, draw: int = 0) -> tuple[Array, NoisySample]:
        """Return the clean image and its noisy measurements. Each `draw` has new noise at the same levels."""
        x, rng = crop.load_pixels(), make_rng(seed, "file")
        is_grey, is_eight_bit, is_regraded, is_compressed = (rng.random(4) < (0.25, 0.6, 0.35, 0.3)) & self.wide
        if is_grey or self.grey:
            x = x.mean(axis=2)
        if is_regraded:  # a random black level and exposure, which may clip shadows and highlights
            x = np.clip((x - rng.uniform(0, 0.3) * (rng.random() < 0.6)) * 2 ** rng.uniform(-1.5, 1.5), 0, 1)
        if is_compressed and self.resolved_noise.is_absent:  # JPEG artefacts alone must not be classified as noise
            x = compress_jpeg(x, rng)
        if self.resolved_noise.is_correlated:  # remove the photograph's own camera noise, which would count as signal
            x = L2_TV(to_float32(x), lam=0.025, iterations=16)
        noisy = add_noise(self.resolved_denoiser.measure(x), self.noise, seed, wide=self.wide, draw=draw)
        if is_eight_bit or self.eight_bit:
            noisy = replace(noisy, image=to_float32(to_uint8(noisy.image)))
        return x, noisy


@dataclass(frozen=True, eq=False)
class LabelSet:
    """Labels of one source, one for each row of `table`."""

    source: Source
    table: pd.DataFrame
    is_composed: bool = False  # derived from other labels, without running the denoiser on these images

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: Any) -> LabelSet:
        """Select a subset by slice, list of indices or boolean mask."""
        return replace(self, table=self.table.iloc[rows].reset_index(drop=True))

    @property
    def name(self) -> str:
        return f"{self.source.name}_composed" if self.is_composed else self.source.name

    @cached_property
    def rows(self) -> list[dict[Any, Any]]:
        return self.table.to_dict("records")

    def make_sample(self, index: int, draw: int = 0) -> tuple[Array, NoisySample]:
        """Regenerate the clean and noisy images of the label at `index`."""
        crop = Crop(*(self.rows[index][field.name] for field in fields(Crop)))
        return self.source.make_sample(crop, self.rows[index]["seed"], draw)

    @property
    def observed(self) -> list[dict[str, float]]:
        """Each label's gain and read noise, if its noise has them."""
        return [{name: row[name] for name in OBSERVED_LEVELS if name in row} for row in self.rows]

    @property
    def images_key(self) -> str:
        """A key of the noisy images alone, shared by all denoisers' labels of those images."""
        return hash_settings(self.source.noise_id, [(row["seed"], round(row["check"], 2)) for row in self.rows])

    @property
    def points(self) -> Array:
        """The oracle parameters in search coordinates, one row for each label."""
        space = self.source.resolved_denoiser.space
        return space.encode_params({name: self.table[f"best_{name}"].to_numpy() for name in space.names}).T

    @property
    def surfaces(self) -> Array:
        """Each label's PSNR, or the source's other metric, on the denoiser's grid."""
        grid_shape = [len(axis) for axis in self.source.resolved_denoiser.space.axes]
        return np.stack(self.table["surface"].tolist()).reshape(len(self), *grid_shape) / STEPS_PER_DB

    def __cache_key__(self) -> Any:
        return self.source, self.images_key, self.points, self.surfaces, self.observed, type(self)


def get_level_column(name: str) -> str:
    """Return the column of a label table that holds the noise level `name`, without overwriting another column."""
    return f"level_{name}" if name in LABEL_COLUMNS or name.startswith(("best_", "level_")) else name


def get_observed_levels(denoiser: Denoiser, noisy: NoisySample) -> dict[str, float]:
    """Return the gain and read noise if `denoiser` takes them."""
    return noisy.observed if denoiser.needs_gain else {}


@lru_cache(maxsize=8)
def _make_projection_vector(size: int) -> Array:
    return np.cos(np.arange(size) * 0.7).astype(np.float32) / np.float32(size**0.5)


def compute_image_checksum(y: Array) -> float:
    """Project `y` on a fixed vector. Unlike a hash, the result is insensitive to floating-point rounding."""
    return float((y.ravel() * _make_projection_vector(y.size)).sum())


def pack_surface(surface: Array) -> Array:
    """Flatten a PSNR surface and quantise it to uint16."""
    return np.round(np.maximum(surface.ravel(), 0) * STEPS_PER_DB).astype(np.uint16)


def compute_label(source: Source, crop: Crop, seed: str) -> dict[str, Any]:
    """Run the oracle search on one image, and return its row of a label table."""
    start_time = time.process_time()
    x, noisy = source.make_sample(crop, seed)
    denoiser = source.resolved_denoiser
    best = search_oracle(
        to_float32(noisy.image),
        to_float32(x),
        denoiser,
        tol=source.tol,
        precision=source.precision,
        observed=get_observed_levels(denoiser, noisy),
        metric_function=resolve_metric(source.metric),
    )
    levels = {get_level_column(name): value for name, value in noisy.levels.items()}
    row = asdict(crop) | {"seed": seed, "check": compute_image_checksum(noisy.image), **levels, "psnr": best.psnr}
    row |= {f"best_{name}": best.params[name] for name in denoiser.space.names}
    row["surface"] = pack_surface(best.surface)
    if source.metric != "psnr":  # the metric's range is unknown, so its surface is not quantised
        surface = STEPS_PER_DB * best.surface.ravel()
        row |= {"metric": get_metric_name(source.metric), "score": best.score, "surface": surface}
    return row | {"seconds": time.process_time() - start_time}
