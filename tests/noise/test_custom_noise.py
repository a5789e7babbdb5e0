"""A user's own `hd.Noise`, from synthesis to a stored predictor and a table of gaps."""

import hashlib
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.ndimage import gaussian_filter

import hyperdn_lib as hd
from hyperdn_lib.data.datasets import sample_crops
from hyperdn_lib.denoisers import L2_TV
from hyperdn_lib.noise.base import NoiseError
from hyperdn_lib.predictor.losses import compute_slot_mse
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.training import TrainingConfig
from hyperdn_lib.predictor_plus.encoders import StatisticsEncoder
from hyperdn_lib.search import labelling
from hyperdn_lib.search.labels import Source
from hyperdn_lib.study import evaluation
from hyperdn_lib.study.study import Study
from hyperdn_lib.utils.cache import Cache

GREY = np.full((100, 100, 3), 0.4, np.float32)


def add_speckle(x, rng, looks):
    return x * rng.gamma(looks, 1 / looks, x.shape)


def add_uniform(x, rng, width, bias=0.0):
    return x + bias + width * rng.uniform(-1, 1, x.shape)


def blur(y, width):
    return gaussian_filter(y, width, axes=(0, 1))


SPECKLE = hd.Noise(add_speckle, name="speckle", looks=(1, 100))
BLUR = hd.Denoiser(blur, width=(0.1, 8))


def test_fixed_level_gives_the_functions_distribution():
    noisy = hd.add_noise(GREY, SPECKLE, seed=0, looks=4)
    assert noisy.levels == {"looks": 4} and noisy.image.dtype == np.float32
    assert stats.kstest(noisy.image.ravel(), stats.gamma(4, scale=0.1).cdf).pvalue > 0.01


def test_omitted_levels_are_drawn_uniformly_on_their_scales():
    noise = hd.Noise(lambda x, rng, **levels: x, a=(1, 100), b=(-1, 1, "linear"), c=(2, 4, "int"), d={"p", "q"})
    levels = pd.DataFrame(hd.add_noise(GREY[:1, :1], noise, seed).levels for seed in range(300))
    assert stats.kstest(np.log10(levels["a"]), stats.uniform(0, 2).cdf).pvalue > 0.01
    assert stats.kstest(levels["b"], stats.uniform(-1, 2).cdf).pvalue > 0.01
    assert set(levels["c"]) == {2, 3, 4} and set(levels["d"]) == {"p", "q"}


def test_draws_and_frames_keep_the_levels_and_change_the_pixels():
    first, repeated, redrawn = (hd.add_noise(GREY, SPECKLE, 1, draw=draw) for draw in (0, 0, 1))
    assert np.array_equal(first.image, repeated.image)
    assert np.array_equal(first.image, hd.add_noise(GREY, SPECKLE, 1, **first.levels).image)
    assert redrawn.levels == first.levels and not np.array_equal(first.image, redrawn.image)
    frames = hd.add_noise(np.stack([GREY, GREY]), SPECKLE, 1, channel_axis=-1).image
    assert not np.array_equal(*frames) and frames[0].std() == pytest.approx(frames[1].std(), rel=0.05)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("gaussian", "61240b4c"),
        ("poisson", "7e0b60ea"),
        ("poisson-gaussian", "7a0490da"),
        ("bw-impulse", "23fff122"),
        ("rgb-impulse", "06f83814"),
        ("bw-impulse+gaussian", "d4935d5d"),
        ("rgb-impulse+gaussian", "122bbd75"),
        ("bw-impulse+poisson", "b5f7e705"),
        ("camera", "ba62e944"),
    ],
)
def test_built_in_noises_keep_the_pixels_of_release_0_4(kind, expected):
    y = hd.add_noise(GREY[:4, :4], kind, seed=7).image
    assert hashlib.sha256(np.rint(100 * y).astype("<i2").tobytes()).hexdigest()[:8] == expected


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, rng: x[1:], "shape"),
        (lambda x, rng: None, "shape"),
        (lambda x, rng: x * np.nan, "NaN"),
        (lambda x, rng: rng.poisson(x), "int64"),
        (lambda x: x, "raised TypeError"),
    ],
)
def test_invalid_noise_function_raises(function, message):
    with pytest.raises(NoiseError, match=message):
        hd.add_noise(GREY, hd.Noise(function), 0)


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="no level sigma"):
        hd.add_noise(GREY, SPECKLE, 0, sigma=0.1)
    with pytest.raises(TypeError, match=r"hd\.Noise"):
        hd.add_noise(GREY, add_speckle, 0)
    with pytest.raises(ValueError, match="range of looks"):
        hd.Noise(add_speckle, looks=(100, 1))
    with pytest.raises(ValueError, match="named seed"):
        hd.Noise(add_speckle, seed=(1, 100))
    with pytest.raises(ValueError, match="hd.adapt"):
        hd.predict(GREY, "l2-tv", noise=SPECKLE)
    with pytest.raises(ValueError, match="assumes Gaussian"):
        hd.tune(GREY, "l2-tv", "sure", noise=SPECKLE)


def test_noise_that_ignores_its_generator_cannot_be_labelled(tmp_path):
    noise = hd.Noise(lambda x, rng: x + np.random.default_rng().normal(0, 0.1, x.shape))
    with pytest.raises(NoiseError, match="randomness"):
        labelling.label_source(Source(BLUR, noise, "bundled-train", 32), 1, Cache(tmp_path), jobs=1)


def test_different_noises_share_no_label_file_and_no_table_row(tmp_path):
    noises = [
        "gaussian",
        hd.Noise(add_speckle, name="gaussian", looks=(1, 100)),
        hd.Noise(add_speckle, looks=(1, 4)),
        hd.Noise(add_speckle, looks=(4, 100)),
        SPECKLE,
        hd.Noise(add_speckle, name="speckle", looks=(1, 4)),
        hd.Noise(lambda x, rng, looks: x * add_speckle(x, rng, looks), name="speckle", looks=(1, 100)),
        hd.Noise(partial(add_uniform, bias=0.1), width=(0.1, 0.2)),
        hd.Noise(partial(add_uniform, bias=0.2), width=(0.1, 0.2)),
        hd.Noise(lambda x, rng: x + rng.normal(0, 0.1, x.shape)),
        hd.Noise(lambda x, rng: x + rng.laplace(0, 0.1, x.shape)),
    ]
    study = Study("quick", {"jobs": 1}, str(tmp_path))
    label_sets = study.get_labels({Source(BLUR, noise, "bundled-train", 32): 1 for noise in noises}, save=True)
    assert len(list(tmp_path.glob("labels/*.parquet"))) == len(noises)
    scores = pd.concat(evaluation.evaluate_selectors(study, labels, []) for labels in label_sets)
    table = evaluation.summarise_scores(scores)
    assert table["noise"].nunique() == len(noises) and table["images"].eq(1).all()
    assert hd.evaluate({}, label_sets, jobs=1)["noise"].tolist() == table["noise"].tolist()


def test_label_file_loads_for_equivalent_code_and_keeps_levels_named_like_columns(tmp_path):
    source = Source(
        BLUR, hd.Noise(lambda x, rng, size: add_uniform(x, rng, size), name="u", size=(0.1, 0.2)), "bundled-train", 32
    )
    labels = labelling.label_source(source, 2, Cache(tmp_path), jobs=1)
    assert labels.table["size"].eq(32).all() and labels.table["level_size"].between(0.1, 0.2).all()
    labelling.write_labels(labels.table, source, tmp_path / "labels.parquet")
    inlined = hd.Noise(lambda x, rng, size: x + size * rng.uniform(-1, 1, x.shape), name="u", size=(0.1, 0.2))
    assert len(labelling.load(tmp_path / "labels.parquet", replace(source, noise=inlined))) == 2


def test_trained_predictor_keeps_its_noise_through_a_file(tmp_path, crop):
    study = Study("quick", {"jobs": 1}, str(tmp_path))
    label_sets = study.get_labels({Source(BLUR, SPECKLE, "bundled-train", 32): 8})
    config = TrainingConfig(compute_slot_mse, epochs=1, batch_size=4, validation_count=1, validation_fraction=0)
    (trained,) = study.train(lambda: Network(StatisticsEncoder(), hidden=256), label_sets, config, 1)
    trained.save(tmp_path / "predictor.safetensors")
    predictor, y = hd.Predictor.load(tmp_path / "predictor.safetensors"), hd.add_noise(crop, SPECKLE, 0).image
    assert (
        predictor.predict(y, BLUR, SPECKLE)
        == predictor.predict(y, BLUR, "speckle")
        == trained.predict(y, BLUR, SPECKLE)
    )
    for noise in ("auto", SPECKLE):
        assert hd.denoise(y, BLUR, noise, predictor).params == predictor.predict(y, BLUR, SPECKLE)
    with pytest.raises(ValueError, match="only with speckle"):
        predictor.predict(y, BLUR, hd.Noise(add_uniform, width=(0.1, 0.2)))


@pytest.mark.filterwarnings("ignore:the best lam is on its upper bound")
@pytest.mark.parametrize("has_clean", [True, False])
def test_adapt_covers_the_noises_whole_range_from_one_image(has_clean, crop, tmp_path):
    y = hd.add_noise(crop, SPECKLE, 0, looks=10).image
    hd.adapt("l2-tv", [y], [crop] if has_clean else None, SPECKLE).save(tmp_path / "predictor.safetensors")
    predictor, gaps, constant_gaps = hd.Predictor.load(tmp_path / "predictor.safetensors"), [], []
    for seed, test_crop in enumerate(sample_crops("bundled-test", 64, 8, (0.5, 1))):
        x = test_crop.load_pixels()
        y = hd.add_noise(x, SPECKLE, seed, looks=(2, 80)[seed % 2]).image
        u = hd.solve(y, "l2-tv", **predictor.predict(y, "l2-tv", SPECKLE))
        best = hd.oracle(y, x, "l2-tv")
        gaps.append(best.psnr - hd.psnr(u, x))
        constant_gaps.append(best.psnr - best.surface)
    assert np.mean(gaps) < np.mean(constant_gaps, axis=0).min() / 3
    assert np.array_equal(hd.denoise(y, "l2-tv", SPECKLE, predictor).image, u)
    assert not predictor.supports(L2_TV, hd.Noise(add_uniform, width=(0.1, 0.2)))
