"""Score files: the per-image scores that are saved beside each table of gaps. docs/formats.md lists their columns."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from hyperdn_lib.data.datasets import Crop
from hyperdn_lib.inference.predictor import Predictor
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.search.labels import LabelSet, Source
from hyperdn_lib.utils.files import write_atomically

FORMAT = "1"
CROP_COLUMNS = [field.name for field in fields(Crop)]


def hash_weights(network: Network) -> str:
    """Return a hash that identifies a trained network in any file."""
    digest = hashlib.sha256()
    for _, tensor in sorted(network.state_dict().items()):
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def hash_table(path: Path) -> str:
    """Return a hash of a CSV file's text, whatever its line endings."""
    return hashlib.sha256(path.read_text(encoding="utf-8").encode()).hexdigest()


def encode_params(params: dict[str, Any]) -> str:
    """Return `params` as JSON, with floats rounded to 7 significant digits."""
    rounded = {name: float(f"{value:.7g}") if isinstance(value, float) else value for name, value in params.items()}
    return json.dumps(rounded, default=lambda value: value.tolist())


def encode_source(source: Source) -> str:
    """Return the fields of `source` as JSON. The denoiser is stored as its name, grid and settings."""
    denoiser = source.resolved_denoiser
    hyperparameters = [asdict(each) for each in denoiser.space.hyperparameters]
    description = {"name": denoiser.name, "hyperparameters": hyperparameters, "settings": denoiser.settings}
    values = {field.name: getattr(source, field.name) for field in fields(source)}
    values |= {"denoiser": description, "noise": source.resolved_noise.key}
    return json.dumps(values, default=lambda value: type(value).__name__)


def encode_argument(value: Any) -> dict[str, list]:
    """Return the weight hashes of a predictor without adapters; raise TypeError for any other value."""
    if not isinstance(value, Predictor) or value.adapters:
        raise TypeError(f"{type(value).__name__} cannot be stored in a score file")
    return {
        "weights": [hash_weights(each.network) for each in value.models],
        "known": [each.known for each in value.models],
    }


def encode_selector(select: Any) -> str | None:
    """Return JSON from which `select` can be rebuilt, if it is a partial of one of the library's functions."""
    if not isinstance(select, partial) or not select.func.__module__.startswith("hyperdn_lib."):
        return None
    call = {"function": select.func.__name__, "args": select.args, "keywords": select.keywords}
    try:
        return json.dumps(call, default=encode_argument)
    except TypeError:
        return None


def make_oracle_records(tests: LabelSet) -> pd.DataFrame:
    """Return one record for each test image, in which the method is the oracle."""
    names = tests.source.resolved_denoiser.space.names
    return tests.table[CROP_COLUMNS].assign(
        source=encode_source(tests.source),
        image=range(len(tests)),
        noise_seed=tests.table["seed"],
        oracle=tests.table["psnr"],
        oracle_params=[encode_params({name: row[f"best_{name}"] for name in names}) for row in tests.rows],
        oracle_seconds=tests.table["seconds"],
        method="oracle",
        seed=0,
        psnr=tests.table["psnr"],
    )


def make_records(tests: LabelSet, selectors: Sequence[Any], scores: list[dict], use_curves: bool) -> pd.DataFrame:
    """Return the records of one evaluation. `scores` are ordered by image, and then by selector."""
    parts = [make_oracle_records(tests)]
    for offset, selector in enumerate(selectors):
        own_scores = scores[offset :: len(selectors)]
        parts.append(
            parts[0].assign(
                method=selector.name,
                seed=selector.seed,
                selector=encode_selector(selector.select),
                psnr=[score["psnr"] for score in own_scores],
                params=[encode_params(score["params"]) for score in own_scores],
                scoring="tuned" if "calls" in own_scores[0] else "interpolated" if use_curves else "solved",
            )
        )
    return pd.concat(parts, ignore_index=True)


def summarise_records(records: pd.DataFrame) -> dict[str, float]:
    """Return the columns of a table of gaps that follow from one row's records."""
    by_seed = records.assign(gap_db=records["oracle"] - records["psnr"]).groupby("seed")
    gaps = by_seed["gap_db"].mean()
    return {
        "gap_db": gaps.mean(),
        "psnr": by_seed["psnr"].mean().mean(),
        "std": gaps.std() if len(gaps) > 1 else 0,
        "seeds": len(gaps),
        "images": by_seed.size().max(),
    }


def iterate_candidates(evaluations: Sequence[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Yield the records of each method of each evaluation, latest first: all its seeds, then each seed alone."""
    for evaluation in reversed(evaluations):
        for _, records in evaluation.groupby("method", sort=False):
            yield records
            if records["seed"].nunique() > 1:
                yield from (one_seed for _, one_seed in records.groupby("seed"))


def match_rows(table: pd.DataFrame, evaluations: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the records behind each row of `table`, with its index in the column `row`.

    Rows are matched by value, so that a notebook may rename and rearrange them. Some rows may match nothing.
    """
    candidates, matches = list(iterate_candidates(evaluations)), []
    means = pd.DataFrame(
        [((each["oracle"] - each["psnr"]).mean(), each["psnr"].mean()) for each in candidates],
        columns=["gap_db", "psnr"],
        dtype=float,
    )
    for index, row in enumerate(table.filter(["gap_db", "psnr", "method"]).to_dict("records")):
        numbers = pd.Series({name: value for name, value in row.items() if name != "method"}, dtype=float)
        is_equal = ((means[numbers.index] - numbers).abs() < 1e-9).all(axis=1)
        if equal := [candidates[position] for position in np.flatnonzero(is_equal)]:
            records = next((each for each in equal if each["method"].iloc[0] == row.get("method")), equal[0])
            matches.append(records.assign(row=index))
    return pd.concat(matches, ignore_index=True) if matches else pd.DataFrame({"row": pd.Series(dtype=int)})


def write_records(records: pd.DataFrame, path: Path, table_path: Path) -> None:
    """Write a score file, with a hash of the table at `table_path` in its metadata."""
    compact = records.astype(dict.fromkeys(records.select_dtypes(float), np.float32))
    metadata = {"format": FORMAT, "table_sha256": hash_table(table_path)}
    arrow_table = pa.Table.from_pandas(compact, preserve_index=False).replace_schema_metadata(metadata)
    with write_atomically(path) as temporary_path:
        pq.write_table(arrow_table, temporary_path, compression="zstd", write_statistics=False)


def read_records(path: Path) -> tuple[pd.DataFrame, str]:
    """Return the records of a score file, and the hash of its table."""
    arrow_table = pq.read_table(path)
    metadata = arrow_table.schema.metadata or {}
    if metadata.get(b"format") != FORMAT.encode():
        raise ValueError(f"{path} is not in score format {FORMAT}. A newer HyperDn may read it.")
    records = arrow_table.to_pandas()
    return records.astype(dict.fromkeys(records.select_dtypes("float32"), float)), metadata[b"table_sha256"].decode()
