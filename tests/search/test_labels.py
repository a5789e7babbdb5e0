import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import hyperdn_lib as hd
from hyperdn_lib.data import datasets
from hyperdn_lib.image.metrics import compute_ssim
from hyperdn_lib.search import labelling, labels
from hyperdn_lib.search.labelling import label_source
from hyperdn_lib.search.labels import Source
from hyperdn_lib.study import evaluation
from hyperdn_lib.study.study import Study
from hyperdn_lib.utils.cache import Cache

SOURCE = Source("l2-tv", "gaussian", "bundled-train", 32, (0.3, 1))


def make_labels(source, count, directory, jobs=1):
    return label_source(source, count, Cache(directory), jobs)


def count_cache_hits(source, count, directory):
    cache = Cache(directory)
    label_source(source, count, cache, jobs=1)
    return cache.hit_counts["labels"]


def assert_labels_equal(a, b):
    pd.testing.assert_frame_equal(*(each.table.drop(columns="seconds") for each in (a, b)))


def test_label_equals_the_oracle_of_its_regenerated_image(tmp_path):
    stored = make_labels(replace(SOURCE, denoiser="nll-tv", noise="poisson"), 3, tmp_path)
    x, noisy = stored.make_sample(2)
    oracle = hd.oracle(noisy.image, x, "nll-tv", **noisy.observed)
    assert (stored.rows[2]["psnr"], 10 ** stored.points[2, 0]) == pytest.approx((oracle.psnr, oracle.params["lam"]))
    assert stored.surfaces[2] == pytest.approx(oracle.surface, abs=0.0011)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:the workers loaded")
def test_labels_do_not_depend_on_the_workers(tmp_path):
    assert_labels_equal(make_labels(SOURCE, 12, tmp_path / "one"), make_labels(SOURCE, 12, tmp_path / "two", jobs=2))


def test_cached_labels_are_reused_and_extended(tmp_path):
    caches = Cache(tmp_path), Cache(tmp_path)
    first, extended = label_source(SOURCE, 4, caches[0], jobs=1), label_source(SOURCE, 6, caches[1], jobs=1)
    assert_labels_equal(extended[:4], first)
    assert [cache.hit_counts["labels"] for cache in caches] == [0, 4]


@pytest.mark.parametrize("change", [{"tol": 5e-4}, {"precision": 0.001}, {"scales": (0.5, 1)}, {"wide": True}])
def test_changed_settings_invalidate_labels(change, tmp_path):
    labelling.write_labels(make_labels(SOURCE, 2, tmp_path).table, SOURCE, tmp_path / "saved.parquet")
    assert count_cache_hits(replace(SOURCE, **change), 2, tmp_path) == 0
    assert labelling.load(tmp_path / "saved.parquet", replace(SOURCE, **change)) is None
    assert len(labelling.load(tmp_path / "saved.parquet", SOURCE)) == 2


def test_changed_denoiser_or_pixels_invalidate_labels(tmp_path, monkeypatch):
    def make_scaling_source(factor):
        return replace(SOURCE, denoiser=hd.Denoiser(lambda y, k: factor * k * y, k=(0.5, 2)))

    assert [count_cache_hits(make_scaling_source(factor), 2, tmp_path) for factor in (1, 1, 1.000001)] == [0, 2, 0]
    load_pixels = datasets.Crop.load_pixels
    monkeypatch.setattr(datasets.Crop, "load_pixels", lambda crop: load_pixels(crop)[::-1])
    assert count_cache_hits(make_scaling_source(1), 2, tmp_path) == 0


def test_monkeypatch_applies_although_workers_lack_it(tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "pack_surface", lambda surface: np.zeros(surface.size, np.uint16))
    with pytest.warns(UserWarning, match="other code"):
        assert not make_labels(SOURCE, 4, tmp_path, jobs=2).surfaces.any()


@pytest.mark.slow
def test_killed_process_resumes_from_the_cache(tmp_path):
    code = f"from hyperdn_lib.search.labelling import *; label_source({SOURCE!r}, 2000, Cache(r'{tmp_path}'), jobs=1)"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        while process.poll() is None and not list(tmp_path.rglob("*.json.check")):
            time.sleep(0.05)
        process.kill()
    saved_count, cache = len(list(tmp_path.rglob("*.json.check"))), Cache(tmp_path)
    resumed = label_source(SOURCE, saved_count + 4, cache, jobs=1)
    assert 0 < saved_count < 2000 and cache.hit_counts["labels"] == saved_count
    assert_labels_equal(resumed[:5], make_labels(SOURCE, 5, tmp_path / "fresh"))


def test_corrupt_or_newer_file_raises(tmp_path, monkeypatch):
    path, table = tmp_path / "saved.parquet", make_labels(SOURCE, 1, tmp_path).table
    with monkeypatch.context() as patch:
        patch.setattr(labelling, "FORMATS", ("99",))
        labelling.write_labels(table, SOURCE, path)
    with pytest.raises(datasets.DataError, match="label format"):
        labelling.load(path, SOURCE)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(datasets.DataError, match=f"{path.name} is corrupt"):
        labelling.load(path, SOURCE)


def test_wide_sources_hold_grey_and_8_bit_images(tmp_path):
    stored = make_labels(replace(SOURCE, wide=True), 16, tmp_path)
    images = [stored.make_sample(i)[1].image for i in range(16)]
    assert {y.ndim for y in images} == {2, 3}
    assert {np.allclose(y * 255, np.rint(y * 255).clip(0, 255), atol=1e-3) for y in images} == {True, False}


def test_labels_and_tables_record_another_metric(tmp_path):
    study = Study(changes={"jobs": 1}, out=tmp_path)
    source = labels.Source("l2-tv", "gaussian", "bundled-test", 32, metric="ssim")
    (computed,) = study.get_labels({source: 2}, save=True)
    x, noisy = computed.make_sample(0)
    stored = labelling.load(tmp_path / "labels" / "l2-tv_gaussian_bundled-test_32_ssim.parquet", source)
    dense = [compute_ssim(hd.solve(noisy.image, "l2-tv", lam=lam), x) for lam in np.geomspace(0.005, 0.6, 60)]
    assert stored.rows[0]["metric"] == "ssim" and stored.rows[0]["score"] == pytest.approx(max(dense), abs=1e-3)
    assert stored.surfaces[0].max() == pytest.approx(max(dense), abs=0.03)
    fixed = evaluation.ParameterSelector("fixed", lambda noisy, source: {"lam": 0.005})
    row = evaluation.summarise_scores(evaluation.evaluate_selectors(study, computed[:1], [fixed])).iloc[0]
    assert row["metric"] == "ssim" and row["gap"] == pytest.approx(max(dense) - dense[0], abs=2e-3)


def test_damaged_label_file_never_loads_with_other_values(tmp_path):
    source, path = Source("l2-tv", "gaussian", "bundled-train", 32), tmp_path / "labels.parquet"
    table = pd.DataFrame({"seed": ["a", "b"], "psnr": [30.5, 31.5], "surface": [np.arange(9, dtype=np.uint16)] * 2})
    labelling.write_labels(table, source, path)
    content, error_count = path.read_bytes(), 0
    for index in range(0, len(content), 3):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1 << index % 8]) + content[index + 1 :])
        try:
            assert labelling.read(path)[0].to_json() == table.to_json()
        except datasets.DataError:
            error_count += 1
    assert error_count > 100
