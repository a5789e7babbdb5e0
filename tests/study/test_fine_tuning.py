import warnings
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

import hyperdn_lib as hd
from hyperdn_lib.denoisers import get_denoiser
from hyperdn_lib.inference.predictor import PRETRAINED_PATHS, load_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:the image is far outside", "ignore:the best width")


def add_speckle(x, rng, looks):
    return x * rng.gamma(looks, 1 / looks, x.shape)


def blur(y, width, *, factor=1):
    return gaussian_filter(y, width * factor, axes=(0, 1))


SPECKLE, BLUR = hd.Noise(add_speckle, looks=(2, 200)), hd.Denoiser(blur, width=(0.2, 5))


def make_small_labels(denoiser, noise=SPECKLE, dataset="bundled-train", label_count=4):
    return hd.make_labels(denoiser, noise, dataset=dataset, label_count=label_count, size=32, jobs=1)


@pytest.fixture(scope="module")
def training_labels():
    return make_small_labels(BLUR, label_count=40)


@pytest.fixture(scope="module")
def predictor(training_labels):
    return hd.fine_tune(training_labels, epochs=16)


def test_evaluation_matches_direct_computation_and_beats_constant(predictor, training_labels):
    tests, gaps = make_small_labels(BLUR, dataset="bundled-test", label_count=12), []
    constant = {"width": 10 ** training_labels.points.mean()}
    for x, noisy in map(tests.make_sample, range(len(tests))):
        candidates = predictor.predict(noisy.image, BLUR, SPECKLE), constant
        oracle_psnr = hd.oracle(noisy.image, x, BLUR).psnr
        gaps.append([oracle_psnr - hd.psnr(hd.solve(noisy.image, BLUR, **params), x) for params in candidates])
    expected_gap, constant_gap = np.mean(gaps, axis=0)
    table = hd.evaluate({"fine-tuned": predictor}, tests, jobs=1)
    assert table[["method", "images"]].to_numpy().tolist() == [["fine-tuned", 12], ["oracle", 12]]
    assert table["gap_db"].tolist() == pytest.approx([expected_gap, 0], abs=0.005)
    assert expected_gap < constant_gap / 2


@pytest.mark.parametrize("gain", [1, 700])
def test_low_contrast_image_keeps_its_black_level(predictor, crop, gain):
    y = gain * hd.add_noise(0.1 + 0.02 * crop, SPECKLE, 0, looks=200).image
    assert predictor.predict(y, BLUR, SPECKLE).get("black", 0) == 0


def test_earlier_configurations_are_unchanged_and_saving_preserves_all(predictor, crop, tmp_path):
    predictor.save(tmp_path / "predictor")
    loaded, y = hd.Predictor.load(tmp_path / "predictor"), hd.add_noise(crop, SPECKLE, 0).image
    assert loaded.predict(y, BLUR, SPECKLE) == predictor.predict(y, BLUR, SPECKLE)
    original = hd.Predictor.load(PRETRAINED_PATHS["hyperdn"])
    for configuration in original.configurations:
        y = hd.add_noise(crop, configuration[1], 0).image
        assert loaded.predict(y, *configuration) == original.predict(y, *configuration)


def test_fine_tuned_model_is_not_used_for_other_configurations(predictor, crop):
    extended = hd.fine_tune(make_small_labels("l2-tv-bregman"), predictor, epochs=1)
    assert extended.supports(get_denoiser("l2-tv-bregman"), SPECKLE)
    assert extended.predict(crop, BLUR, SPECKLE) == predictor.predict(crop, BLUR, SPECKLE)
    assert extended.predict(crop, "l2-tv-bregman") == load_pretrained("hyperdn").predict(crop, "l2-tv-bregman")
    other_blur = hd.Denoiser(partial(blur, factor=8), name="blur", width=(0.2, 5))
    for denoiser, noise in ((BLUR, "gaussian"), (other_blur, SPECKLE), ("l2-tgv-120", SPECKLE)):
        with pytest.raises(ValueError, match="does not support|has no labels"):
            extended.predict(crop, denoiser, noise)


@pytest.mark.parametrize("model", ["hyperdn", "hyperdn+"])
@pytest.mark.parametrize(("factor", "scale"), [(1e-6, "log"), (1e4, "linear")])
def test_parameter_units_do_not_affect_initial_predictions(model, factor, scale):
    denoiser = hd.Denoiser(partial(blur, factor=factor), width=(0.2 / factor, 2 / factor, scale))
    labels, rng_state = make_small_labels(denoiser, "gaussian", label_count=8), torch.get_rng_state()
    predictor = hd.fine_tune(labels, model, epochs=2, learning_rate=1e-5)
    assert torch.equal(torch.get_rng_state(), rng_state)
    space, images = denoiser.space, [labels.make_sample(index)[1].image for index in range(8)]
    points = [space.encode_params(predictor.predict(y, denoiser)) for y in images]
    assert np.mean(points) == pytest.approx(labels.points.mean(), abs=0.2 * np.ptp(space.axes[0]))


def test_directory_splits_are_disjoint_and_overlap_warns(tmp_path, photo):
    for index in range(6):
        Image.fromarray((255 * photo[40 * index :][:40]).astype(np.uint8)).save(tmp_path / f"{index}.png")
    training, tests = (make_small_labels(BLUR, dataset=f"{tmp_path}#{split}") for split in ("train", "test"))
    predictor = hd.fine_tune(training, epochs=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the predictor was fine-tuned")
        hd.evaluate(predictor, tests, jobs=1)
    with pytest.warns(UserWarning, match="fine-tuned on . of the test photographs"):
        hd.evaluate(predictor, make_small_labels(BLUR, dataset=tmp_path), jobs=1)


def test_invalid_arguments_raise(training_labels):
    discrete = hd.Denoiser(blur, width=(1, 3, "int"))
    namesake = hd.Denoiser(partial(blur, factor=2), name="blur", width=(0.2, 5))
    for call, message in (
        (lambda: make_small_labels(BLUR, label_count=0), "label_count must be"),
        (lambda: make_small_labels(BLUR, dataset="no-such-set"), "unknown data set"),
        (lambda: hd.make_labels(BLUR, size=4), "size must be"),
        (lambda: hd.fine_tune(training_labels, epochs=0), "epochs must be"),
        (lambda: hd.fine_tune(training_labels, "resnet"), "unknown model"),
        (lambda: hd.fine_tune(make_small_labels(discrete)), "integer or categorical"),
        (lambda: hd.fine_tune([training_labels, make_small_labels(namesake)]), "both named 'blur'"),
        (lambda: hd.evaluate("hyperdn", training_labels, jobs=1), "does not support blur"),
        (lambda: hd.evaluate("hyperdn", np.ones((8, 8))), "hd.make_labels"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
