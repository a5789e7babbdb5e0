"""Computing labels in parallel, and reading and writing the label files that docs/formats.md describes."""

import json
import math
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from hyperdn_lib.data.datasets import DataError, sample_crops
from hyperdn_lib.search.labels import LabelSet, Source, compute_image_checksum, compute_label
from hyperdn_lib.utils.cache import Cache, CacheTask
from hyperdn_lib.utils.cache_keys import compute_cache_key, hash_settings
from hyperdn_lib.utils.files import write_atomically

FORMATS = ("1", "2")
CHECKSUM_TOLERANCE = 2e-3
BATCH_PIXEL_COUNT = 8 * 96**2  # a worker labels up to this many pixels in one batch


def _compute_checksum(table: pa.Table, metadata: dict[str, str]) -> str:
    """Return a CRC of the names, the values and the metadata. Parquet's page checksums do not cover a file's footer."""
    crc = zlib.crc32(json.dumps([metadata, table.column_names], sort_keys=True).encode())
    for column in table.columns:
        if pa.types.is_list(column.type):
            crc = zlib.crc32(column.combine_chunks().flatten().to_numpy().tobytes(), crc)
        else:
            crc = zlib.crc32(json.dumps(column.to_pylist()).encode(), crc)
    return f"{crc:08x}"


def write_labels(table: pd.DataFrame, source: Source, path: Path, commit: str = "") -> None:
    """Write `table` as a Parquet file, with the source's settings and `commit` in its metadata."""
    metadata = {"format": FORMATS[-1], "settings": json.dumps(source.settings), "commit": commit}
    arrow_table = pa.Table.from_pandas(table, preserve_index=False)
    arrow_table = arrow_table.replace_schema_metadata(metadata | {"checksum": _compute_checksum(arrow_table, metadata)})
    with write_atomically(path) as temporary_path:
        pq.write_table(arrow_table, temporary_path, compression="zstd", use_dictionary=False, write_page_checksum=True)


def read(path: Path) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return the rows and the metadata of any label file."""
    content = Path(path).read_bytes()
    try:
        arrow_table = pq.read_table(pa.BufferReader(content), page_checksum_verification=True)
        metadata = {key.decode(): value.decode() for key, value in (arrow_table.schema.metadata or {}).items()}
        is_supported, checksum = metadata.get("format") in FORMATS, metadata.pop("checksum", None)
        if is_supported and checksum and checksum != _compute_checksum(arrow_table, metadata):
            raise ValueError("its checksum does not match")
    except (pa.ArrowException, OSError, ValueError, TypeError) as error:
        raise DataError(f"{path} is corrupt ({error}). Restore it, or delete it to recompute its labels.") from error
    if not is_supported:
        raise DataError(f"{path} is not in label format {' or '.join(FORMATS)}. A newer HyperDn may read it.")
    return arrow_table.to_pandas(), metadata


def load(path: Path, source: Source) -> LabelSet | None:
    """Return the labels in `path`, whichever version of the code computed them.

    The result is None if the file's settings or its first image differ from those of `source`.
    """
    table, metadata = read(path)
    if "settings" in metadata:
        settings_match = json.loads(metadata["settings"]) == source.settings
    else:  # format 1 stores no settings. Every denoiser whose results have changed since then has `settings`
        grid_size = math.prod(len(axis) for axis in source.resolved_denoiser.space.axes)
        settings_match = not source.resolved_denoiser.settings and len(table["surface"][0]) == grid_size
    if not settings_match:
        return None
    labels = LabelSet(source, table)
    checksum = compute_image_checksum(labels.make_sample(0)[1].image)
    return labels if abs(labels.rows[0]["check"] - checksum) < CHECKSUM_TOLERANCE else None


def label_source(source: Source, count: int, cache: Cache, jobs: int = -1, scheduler: str | None = None) -> LabelSet:
    """Return the first `count` labels of `source`.

    A label is read from `cache` if the same code computed it for the same pixels. The others are computed in `jobs`
    processes, or on the workers of the Dask `scheduler`.
    """
    code = compute_label, source
    key_prefix = f"{source.name}-{compute_cache_key(code)}"
    tasks = []
    for index, crop in enumerate(sample_crops(source.dataset, source.size, count, source.scales)):
        seed = f"{source.dataset}/{source.size}/{index}"
        image_key = hash_settings(seed, crop, zlib.crc32(crop.load_pixels().tobytes()))
        tasks.append(CacheTask(f"{key_prefix}/{image_key}", partial(compute_label, source, crop, seed)))
    rows = cache.get_or_compute(
        "labels",
        tasks,
        code=code,
        batch_size=max(min(BATCH_PIXEL_COUNT // source.size**2, count // 8), 1) if source.size else 1,
        jobs=1 if source.resolved_denoiser.device == "cuda" else jobs,
        scheduler=scheduler,
        description=source.name,
    )
    surface_dtype = np.uint16 if source.metric == "psnr" else np.float64
    return LabelSet(source, pd.DataFrame([row | {"surface": np.array(row["surface"], surface_dtype)} for row in rows]))
