"""A user's denoiser on the command line: its function, its parameter ranges, and its example images."""

import runpy
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hyperdn_lib.cli.batch import list_images
from hyperdn_lib.denoisers import get_denoiser
from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.io import read_pixels


def parse_value(text: str) -> int | float | str:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text


def parse_ranges(texts: Sequence[str]) -> dict[str, Any]:
    """Convert the values of `--range` to the keyword arguments of `Denoiser`."""
    ranges: dict[str, Any] = {}
    for text in texts:
        name, _, values = text.partition("=")
        if not name.isidentifier() or not {":", ","} & set(values):
            raise ValueError(f"a range is h=0.003:0.5, keep=0:1:linear, size=3:11:int or mode=soft,hard; got {text!r}")
        ranges[name] = (
            set(map(parse_value, values.split(","))) if "," in values else [*map(parse_value, values.split(":"))]
        )
    return ranges


def load_denoiser(spec: str, range_texts: Sequence[str], adapters: dict[str, Any]) -> Denoiser:
    """Load a built-in denoiser's name or FILE.py:FUNCTION. Without `range_texts`, `adapters` supply the ranges."""
    path, _, attribute = spec.rpartition(":")
    function: Any = spec
    if path:
        if not Path(path).is_file():
            raise ValueError(f"{path}: no such file")
        sys.path.insert(0, str(Path(path).resolve().parent))  # as `python FILE.py` does, for its sibling modules
        try:
            function = runpy.run_path(path)[attribute]
        except Exception as error:
            raise ValueError(f"cannot load {attribute} from {path} ({type(error).__name__}: {error})") from error
        if not callable(function):
            raise ValueError(f"{spec} is not a function")
    if isinstance(function, str | Denoiser):
        if range_texts:
            raise ValueError(f"{spec} has its own ranges; omit --range")
        return get_denoiser(function)
    name = getattr(function, "__name__", attribute)
    stored = [adapter.ranges for key, adapter in adapters.items() if key.startswith(f"{name}(") and adapter.ranges]
    if not range_texts and not stored:
        raise ValueError(f"{spec} needs a --range for each parameter, or a --predictor that was adapted to it")
    ranges = parse_ranges(range_texts) or stored[-1]
    categorical = {key: set(value["choices"]) for key, value in ranges.items() if isinstance(value, dict)}
    return Denoiser(function, name=name, **ranges | categorical)


def read_pairs(
    noisy_directory: Path, clean_directory: Path | None
) -> tuple[list[Array], list[Array] | None, list[Path]]:
    """Return the noisy images, the clean images with the same file stems, and the skipped directory entries."""
    noisy_paths, skipped = list_images(noisy_directory)
    if clean_directory is None:
        return list(map(read_pixels, noisy_paths)), None, skipped
    clean_paths, skipped_clean = list_images(clean_directory)
    for paths, others in ((noisy_paths, clean_paths), (clean_paths, noisy_paths)):
        counts = Counter(path.stem for path in others)
        if unmatched := next((path for path in paths if counts[path.stem] != 1), None):
            raise ValueError(
                f"{unmatched} needs one file with the same stem in {others[0].parent}; found {counts[unmatched.stem]}"
            )
    clean_by_stem = {path.stem: path for path in clean_paths}
    ys, xs = list(map(read_pixels, noisy_paths)), [read_pixels(clean_by_stem[path.stem]) for path in noisy_paths]
    for path, y, x in zip(noisy_paths, ys, xs, strict=True):
        if y.shape != x.shape:
            raise ValueError(f"{path} has shape {y.shape}, but {clean_by_stem[path.stem]} has {x.shape}")
    return ys, xs, skipped + skipped_clean
