"""Files that earlier releases wrote load completely and give the same results as in those releases."""

import json
from functools import partial
from pathlib import Path

import pytest
from scipy.ndimage import gaussian_filter

import hyperdn_lib as hd
from hyperdn_lib.denoisers import get_denoiser
from hyperdn_lib.search import labelling
from hyperdn_lib.search.labels import Source
from hyperdn_lib.study import profiles

RELEASED_DIRECTORY = Path(__file__).with_name("released")
HUBER_SOURCE = Source("huber-tv-admm", "bw-impulse", "bundled-train", 32, (0.3, 1))


def blur(y, width, factor=1):
    return gaussian_filter(y, width * factor, axes=(0, 1))


def load_original_and_resaved(version, directory):
    original = hd.Predictor.load(RELEASED_DIRECTORY / f"predictor-format-{version}.safetensors")
    original.save(directory / "resaved.safetensors")
    return original, hd.Predictor.load(directory / "resaved.safetensors")


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_predictor_reproduces_results_stored_in_its_notes(version, crop, tmp_path):
    for predictor in load_original_and_resaved(version, tmp_path):
        notes = predictor.notes
        cases = notes.get("answers") or [(name, "gaussian", notes[name]) for name in ("nlm", "l2-tv")]
        for denoiser, noise, expected in cases:
            y = hd.add_noise(crop, noise, 0, **({"sigma": 0.1} if version < 3 else {})).image
            assert predictor.predict(y, denoiser, noise) == pytest.approx(expected, rel=1e-4), denoiser


def test_format_4_preserves_specialist_and_custom_adapter(crop, tmp_path):
    y = hd.add_noise(crop, "gaussian", 0).image
    original, resaved = load_original_and_resaved(4, tmp_path)
    assert original.adapters == resaved.adapters and len(original.adapters) == 2
    for predictor in (original, resaved):
        assert predictor.select_model("l2-tv", "gaussian") is predictor.models[1]
        assert predictor.trust.keys() == {"gap", "constant_gap"}
        params = predictor.predict(y, hd.Denoiser(blur, width=(0.2, 5)))
        assert params == pytest.approx(predictor.notes["blur_answer"], rel=1e-4)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_only_formats_1_to_3_match_adapters_without_bound_values(version, tmp_path):
    nlm = get_denoiser("nlm")
    with_bound_values = hd.Denoiser(partial(blur, factor=8), *nlm.space.hyperparameters, name="nlm")
    for predictor in load_original_and_resaved(version, tmp_path):
        assert predictor.supports(nlm, "gaussian")
        assert predictor.supports(with_bound_values, "gaussian") == (version < 4)


def test_pretrained_predictor_reproduces_released_results(crop):
    for denoiser, noise, expected in json.loads((RELEASED_DIRECTORY / "shipped-answers.json").read_text()):
        assert hd.predict(hd.add_noise(crop, noise, 0).image, denoiser, noise) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("version", "source"), [(1, Source("l2-tv", "gaussian", "bundled-train", 32, (0.3, 1))), (2, HUBER_SOURCE)]
)
def test_labels_load_and_match_oracle_on_their_images(version, source):
    labels = labelling.load(RELEASED_DIRECTORY / f"labels-format-{version}-{source.denoiser}.parquet", source)
    x, noisy = labels.make_sample(2)
    expected = hd.oracle(noisy.image, x, source.denoiser)
    assert len(labels) == 3 and labels.rows[2]["psnr"] == pytest.approx(expected.psnr, abs=0.005)
    assert labels.surfaces[2] == pytest.approx(expected.surface, abs=0.1)


@pytest.mark.parametrize(
    ("release", "expected"),
    [("0.3", ("laptop", 2, "convnext_tiny.in12k_ft_in1k")), ("0.4", ("quick", 3, "convnext_atto"))],
)
def test_parameter_file_loads(release, expected):
    config = profiles.load_profile(str(RELEASED_DIRECTORY / f"parameters-{release}.yml"))
    assert (config.profile, config.epochs, config.backbone) == expected


def test_labels_of_changed_solver_are_readable_but_not_reused():
    path = RELEASED_DIRECTORY / "labels-format-1-huber-tv-admm.parquet"
    table, _ = labelling.read(path)
    assert len(table) == 3 and {"best_lam", "best_delta", "surface"} <= set(table)
    assert labelling.load(path, HUBER_SOURCE) is None
