from functools import partial

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import hyperdn_lib as hd
from hyperdn_lib.denoisers import PAPER_SOLVERS
from hyperdn_lib.image.axes import unstack_params
from hyperdn_lib.image.conversion import to_uint8
from hyperdn_lib.inference.predictor import load_pretrained
from hyperdn_lib.noise.models import compress_jpeg, get_noise
from hyperdn_lib.study.sources import TABLE_4
from hyperdn_lib.utils.files import WEIGHTS_DIRECTORY


def measure_gap(y, x, denoiser, noise, **observed):
    u = hd.solve(y, denoiser, **hd.predict(y, denoiser, noise=noise))
    return hd.oracle(y, x, denoiser, **observed).psnr - hd.psnr(u, x)


def blur(y, width, *, factor=1):
    return gaussian_filter(y, width * factor, axes=(0, 1))


@pytest.mark.parametrize(("denoiser", "noise"), TABLE_4)
def test_pretrained_predictor_is_near_oracle_on_unseen_photograph(denoiser, noise, photo):
    noisy = hd.add_noise(photo[:160, :160], noise, 7)
    max_gap = 0.1 if get_noise(noise).has_impulses else 0.02 if denoiser.startswith("l2") else 0.05
    assert measure_gap(noisy.image, photo[:160, :160], denoiser, noise, **noisy.observed) < max_gap


@pytest.mark.parametrize("sigma", [2, 25, 80])
@pytest.mark.parametrize("is_grey", [False, True])
def test_gap_is_small_for_8_bit_images_at_extreme_noise_levels(sigma, is_grey, photo):
    x = photo.mean(axis=2) if is_grey else photo
    y = to_uint8(hd.add_noise(x, "gaussian", 0, sigma=sigma / 255).image)
    assert measure_gap(y, x, "l2-tv", "gaussian") < 0.04


@pytest.mark.parametrize("variant", ["jpeg", "video levels", "random values"])
def test_unsaturated_impulses_select_general_model(variant, photo):
    x, rng = photo[:128, :128], np.random.default_rng(0)
    y = hd.add_noise(x, "bw-impulse", 0, amount=0.2).image
    y, x = {
        "jpeg": (compress_jpeg(y, rng), x),
        "video levels": (0.06 + 0.86 * y, 0.06 + 0.86 * x),
        "random values": (np.where(y == x, x, rng.random(x.shape)), x),
    }[variant]
    params = hd.predict(y, "huber-tv", "bw-impulse")
    assert params == hd.Predictor(load_pretrained().models[:1]).predict(y, "huber-tv", "bw-impulse")
    assert hd.psnr(hd.solve(y, "huber-tv", **params), x) > hd.psnr(y, x) + 8


@pytest.mark.parametrize("y", [np.zeros((1, 1)), np.ones((3, 50, 3)), np.full((40, 40), 7, np.uint8)])
def test_degenerate_images_get_valid_parameters(y):
    for denoiser, noise in TABLE_4:
        assert hd.solve(y, denoiser, **hd.predict(y, denoiser, noise)).shape == y.shape


def test_given_camera_levels_are_returned_unchanged(photo):
    params = hd.predict(photo, "nll-tv", "poisson-gaussian", gain=0.02, read_noise=0.01)
    assert params.keys() == {"lam", "gain", "read_noise"} and (params["gain"], params["read_noise"]) == (0.02, 0.01)


@pytest.mark.parametrize(
    ("denoiser", "noise", "message"),
    [
        ("l2-tv", "bw-impulse", "no labels"),
        ("dequip", "gaussian", "does not support dequip"),
        ("l2-tv", "pink", "unknown noise"),
    ],
)
def test_unsupported_configuration_raises(denoiser, noise, message, crop):
    with pytest.raises(ValueError, match=message):
        hd.predict(crop, denoiser, noise)


def test_pretrained_weights_are_small_and_trained_only_on_training_pool():
    for path in WEIGHTS_DIRECTORY.glob("*.safetensors"):
        assert path.stat().st_size < 5e6
    models = [*load_pretrained("hyperdn").models, *load_pretrained().models]
    assert {name.split("_")[2] for model in models for name in model.notes["labels"]} == {"bsds500"}


def test_model_selection_is_preserved_by_adapting_and_saving(crop, tmp_path):
    y = hd.add_noise(crop, "rgb-impulse", 0).image
    general, gaussian, impulse, *_ = (hd.Predictor([model]) for model in load_pretrained().models)
    hd.adapt("nlm", [y], [crop], widen=2).save(tmp_path / "predictor")
    loaded = hd.Predictor.load(tmp_path / "predictor")
    for expected, *configuration in (
        (gaussian, "l2-tgv", "gaussian"),
        (impulse, "huber-tv", "rgb-impulse"),
        (general, "huber-tv", "gaussian"),
        (general, "huber-tv", "bw-impulse+gaussian"),
    ):
        assert loaded.predict(y, *configuration) == expected.predict(y, *configuration)
    assert loaded.predict(y, "l2-tgv") != general.predict(y, "l2-tgv")


def test_adapter_does_not_match_same_name_with_other_bound_values(crop, tmp_path):
    y, plain = hd.add_noise(crop, "gaussian", 0).image, hd.Denoiser(blur, width=(0.2, 5))
    scaled = hd.Denoiser(partial(blur, factor=8), name="blur", width=(0.2, 5))
    adapted = hd.adapt(plain, [y], [crop], widen=False)
    adapted.save(tmp_path / "predictor")
    for predictor in (adapted, hd.Predictor.load(tmp_path / "predictor")):
        assert list(predictor.adapters)[-1] == "blur(width) with gaussian noise"
        assert predictor.supports(plain, "gaussian")
        with pytest.raises(ValueError, match="does not support blur.*factor=8"):
            predictor.predict(y, scaled)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "max_gap"), [("hyperdn", 0.2), ("hyperdn+", 0.1)])
def test_both_models_support_paper_solvers(model, max_gap, photo):
    for name, noise in TABLE_4:
        x, solver = photo[:128, :128], PAPER_SOLVERS[name]
        noisy = hd.add_noise(x, noise, 7)
        u = hd.solve(noisy.image, solver, **hd.predict(noisy.image, solver, noise, **noisy.observed, model=model))
        gap = hd.oracle(noisy.image, x, solver, **noisy.observed).psnr - hd.psnr(u, x)
        assert gap < (max_gap if get_noise(noise).has_impulses else max_gap / 3), (solver, noise)


def test_paper_model_error_names_supported_solver(crop):
    with pytest.raises(ValueError, match="use l2-tv-bregman for l2-tv"):
        hd.predict(crop, "l2-tv", model="hyperdn")


@pytest.mark.parametrize(
    ("model", "denoiser", "noise"),
    [
        ("hyperdn+", "l2-tgv", "gaussian"),
        ("hyperdn+", "huber-tv", "bw-impulse"),
        ("hyperdn+", "nll-tv", "poisson"),
        ("hyperdn", "huber-tv-admm", "gaussian"),
    ],
)
def test_stack_predictions_equal_those_of_single_frames(model, denoiser, noise, photo, monkeypatch):
    monkeypatch.setattr("hyperdn_lib.inference.predictor.MAX_BATCH_SIZE", 4)
    stack = np.stack([hd.add_noise(photo[25 * seed :][:64, :64], noise, seed).image for seed in range(7)])
    stack[1] *= 255  # another intensity range
    stack[2, :, :24] = 0  # a border, so the noisy region has another shape
    stack[3] = stack[3, ..., :1]  # grey
    stack[5] = compress_jpeg(stack[5], np.random.default_rng(0))  # for impulses, this selects another model
    params = hd.predict(stack, denoiser, noise, model=model, channel_axis=-1)
    for y, predicted in zip(stack, unstack_params(params, len(stack)), strict=True):
        assert predicted == pytest.approx(hd.predict(y, denoiser, noise, model=model), rel=1e-4)
