"""`operator=`, checked with Tikhonov's closed-form solution and brute-force search."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage.transform import radon

import hyperdn_lib as hd
from hyperdn_lib.data import datasets
from hyperdn_lib.denoisers.operator import Operator, OperatorError
from hyperdn_lib.predictor.baseline_cnn import PerConfigurationCNN
from hyperdn_lib.predictor.dataset import LabelDataset
from hyperdn_lib.search.labelling import label_source
from hyperdn_lib.search.labels import Source
from hyperdn_lib.search.tuning import make_objective
from hyperdn_lib.utils.cache import Cache

BOX_KERNEL, MOTION_KERNEL = np.ones((5, 5)) / 25, np.eye(7) / 7
LAPLACIAN = np.array([[0.0, -1, 0], [-1, 4, -1], [0, -1, 0]])
CLEAN = [crop.load_pixels().mean(axis=2) for crop in datasets.sample_crops("bundled-test", 80, 12, (0.4, 1))]
SMALL = CLEAN[0][::4, ::4]


def apply_blur(x, kernel=BOX_KERNEL):
    return ndimage.convolve(x, kernel, mode="wrap", axes=(0, 1))


def compute_transfer_function(kernel, shape):
    impulse = np.zeros(shape)
    impulse[0, 0] = 1
    return np.fft.fft2(apply_blur(impulse, kernel), axes=(0, 1))


def solve_deblurring(y, lam, kernel=BOX_KERNEL):
    blur, laplacian = (compute_transfer_function(each, y.shape) for each in (kernel, LAPLACIAN))
    spectrum = blur.conj() * np.fft.fft2(y, axes=(0, 1)) / (abs(blur) ** 2 + lam * laplacian.real)
    return np.fft.ifft2(spectrum, axes=(0, 1)).real


def make_deblurrer(kernel=BOX_KERNEL):
    solver, operator = partial(solve_deblurring, kernel=kernel), partial(apply_blur, kernel=kernel)
    return hd.Denoiser(solver, operator=operator, name="deblurring", lam=(1e-5, 30))


def make_matrix_solver(operator, shape=SMALL.shape):
    """Tikhonov regularisation of the gradient for any operator, through its dense matrix."""
    basis = np.eye(np.prod(shape)).reshape(-1, *shape)
    matrix = np.stack([np.ravel(operator(image)) for image in basis], axis=1)
    laplacian = np.stack([apply_blur(image, LAPLACIAN).ravel() for image in basis], axis=1)

    def solve_least_squares(y, lam):
        return np.linalg.solve(matrix.T @ matrix + lam * laplacian, matrix.T @ y.ravel()).reshape(shape)

    return hd.Denoiser(solve_least_squares, operator=operator, lam=(1e-4, 1e3))


def add_gaussian(measurements, sigma, seed=0):
    return measurements + np.random.default_rng(seed).normal(0, sigma, measurements.shape)


def compute_gap(y, x, solver, params):
    return hd.oracle(y, x, solver).psnr - hd.psnr(hd.solve(y, solver, **params), x)


DEBLURRER = make_deblurrer()
MASK, PROJECTIONS = np.random.default_rng(0).random(SMALL.shape) < 0.6, np.random.default_rng(1).normal(size=(300, 400))
OPERATORS = {
    "sinogram": (lambda x: radon(x, np.arange(0, 180, 15), circle=False), 0.3),
    "vector": (lambda x: PROJECTIONS @ x.ravel() / 20, 0.05),
    "mask": (lambda x: MASK * x, 0.05),
    "downsampling": (lambda x: x.reshape(10, 2, 10, 2).mean(axis=(1, 3)), 0.05),
}


@pytest.fixture(scope="module", params=OPERATORS)
def problem(request):
    operator, sigma = OPERATORS[request.param]
    return make_matrix_solver(operator), add_gaussian(operator(SMALL), sigma), sigma


def test_oracle_matches_brute_force_for_measurements_of_any_shape(problem):
    solver, y, _ = problem
    expected = max(hd.psnr(solver.function(y, lam), SMALL) for lam in np.geomspace(1e-3, 100, 40))
    result = hd.oracle(y, SMALL, solver)
    assert result.psnr > expected - 0.01 and list(result.params) == ["lam"]
    assert hd.psnr(hd.solve(y, solver, **result.params), SMALL) == pytest.approx(result.psnr, abs=1e-3)


def test_tune_is_near_the_oracle_for_measurements_of_any_shape(problem):
    solver, y, sigma = problem
    result = hd.tune(y, solver, "sure", sigma=sigma)
    assert result.image.shape == SMALL.shape and compute_gap(y, SMALL, solver, result.params) < 0.4
    second = add_gaussian(solver.measure(SMALL), sigma, seed=1)
    assert compute_gap(y, SMALL, solver, hd.tune(y, solver, "n2n", second=second).params) < 0.4


@pytest.mark.parametrize("kernel", [BOX_KERNEL, MOTION_KERNEL])
@pytest.mark.parametrize("method", ["sure", "r2r"])
def test_tune_deblurs_within_0_4_db_of_the_oracle(method, kernel):
    solver, gaps = make_deblurrer(kernel), []
    for x, sigma in zip(CLEAN, (0.005, 0.01, 0.02, 0.05), strict=False):
        y = add_gaussian(apply_blur(x, kernel), sigma)
        gaps.append(compute_gap(y, x, solver, hd.tune(y, solver, method).params))
    assert np.mean(gaps) < 0.4


@pytest.mark.parametrize("kernel", [BOX_KERNEL, MOTION_KERNEL, np.ones((1, 9)) / 9])
@pytest.mark.parametrize("mode", ["wrap", "constant"])
def test_sigma_is_estimated_precisely_behind_a_blur(kernel, mode):
    operator = Operator(lambda x: ndimage.convolve(x, kernel, mode=mode))
    ratios = [
        operator.estimate_sigma(add_gaussian(operator(x), 0.005, i), x.shape) / 0.005 for i, x in enumerate(CLEAN)
    ]
    assert np.abs(np.subtract(ratios, 1)).mean() < 0.04


def test_sure_estimates_the_error_of_the_measurements(photo):
    y = add_gaussian(apply_blur(photo), 0.02).astype(np.float32)
    expected = np.mean(apply_blur(solve_deblurring(y, 0.1) - photo) ** 2)
    assert make_objective(y, DEBLURRER, "sure", sigma=0.02)(np.array([-1.0])) == pytest.approx(expected, rel=0.08)


@settings(max_examples=6)
@given(scale=st.sampled_from([255, 4095, 65535, 1e-6, 37.5]), seed=st.integers(0, 11))
def test_results_follow_the_units_of_the_measurements(scale, seed):
    x = CLEAN[seed]
    y = add_gaussian(apply_blur(x), 0.02, seed)
    expected, result = hd.tune(y, DEBLURRER, "sure").image, hd.tune(scale * y, DEBLURRER, "sure")
    assert result.image / scale == pytest.approx(expected, abs=5e-3)
    assert np.array_equal(pickle.loads(pickle.dumps(result)).image, hd.solve(scale * y, DEBLURRER, **result.params))
    best = hd.solve(scale * y, DEBLURRER, **hd.oracle(scale * y, scale * x, DEBLURRER).params) / scale
    assert hd.psnr(best, x) == pytest.approx(hd.oracle(y, x, DEBLURRER).psnr, abs=0.02)


def test_each_frame_of_a_stack_gets_its_own_parameters():
    operator, sigma = OPERATORS["sinogram"]
    solver, clean = make_matrix_solver(operator), np.stack([SMALL, SMALL.T])
    sinograms = np.stack([add_gaussian(operator(x), sigma * (i + 1)) for i, x in enumerate(clean)])
    result = hd.oracle(sinograms, clean, solver, channel_axis=None)
    assert result.params["lam"] == [
        hd.oracle(y, x, solver).params["lam"] for y, x in zip(sinograms, clean, strict=True)
    ]
    assert hd.solve(sinograms, solver, channel_axis=None, **result.params).shape == clean.shape


@pytest.mark.slow
def test_deepinv_physics_is_an_operator(crop):
    from deepinv.physics import Downsampling, GaussianNoise

    physics = Downsampling((3, 48, 48), factor=2, filter="bicubic", noise_model=GaussianNoise(0.05))
    x = torch.tensor(crop).permute(2, 0, 1)[None]
    torch.manual_seed(0)
    y = physics(x)

    def upsample(y, gamma):
        batch = torch.tensor(y).permute(2, 0, 1)[None]
        return physics.prox_l2(torch.full_like(x, 0.5), batch, gamma)[0].permute(1, 2, 0).numpy()

    solver = hd.Denoiser(upsample, operator=physics, gamma=(1, 1e4))
    assert solver.measure(crop) == pytest.approx(physics.A(x)[0].permute(1, 2, 0).numpy(), abs=1e-6)
    result = hd.tune(y, solver, "sure", sigma=0.05)
    assert result.image.shape == x.shape and hd.psnr(result.image, x) > hd.oracle(y, x, solver).psnr - 0.4


def test_gradient_optimiser_differentiates_through_the_operator():
    x, sigma = CLEAN[0], 0.1
    solver = hd.Denoiser(lambda y, k: k * y, operator=lambda x: x / 2, differentiable=True, k=(0, 3, "linear"))
    result = hd.tune(add_gaussian(x / 2, sigma), solver, "sure", sigma=sigma, optimiser="gradient")
    assert result.params["k"] == pytest.approx(2 / (1 + 4 * sigma**2 / np.mean(x**2)), abs=0.03)


@pytest.mark.parametrize("has_fixed_size", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_clean_images", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_adapt_halves_the_gap_of_the_best_constant(has_clean_images, has_fixed_size):
    def blur(x):
        return apply_blur(x.reshape(80, 80) if has_fixed_size else x)

    solver, sigmas = hd.Denoiser(solve_deblurring, operator=blur, lam=(1e-5, 30)), np.geomspace(0.004, 0.06, 6)
    clean = [crop.load_pixels().mean(axis=2) for crop in datasets.sample_crops("bundled-train", 80, 6, (0.4, 1))]
    noisy = [add_gaussian(blur(x), sigma) for x, sigma in zip(clean, sigmas, strict=True)]
    predictor = hd.adapt(solver, noisy, clean if has_clean_images else None, widen=24)
    assert list(predictor.adapters.values())[-1].label_count == 6 + 24
    tests = [(add_gaussian(blur(x), sigma, seed=1), x) for x, sigma in zip(CLEAN, [*sigmas] * 2, strict=True)]
    oracles = [hd.oracle(y, x, solver) for y, x in tests]
    constant_gap = np.mean([oracle.psnr - oracle.surface for oracle in oracles], axis=0).min()
    assert np.mean([compute_gap(y, x, solver, predictor.predict(y, solver)) for y, x in tests]) < constant_gap / 2


def test_operators_with_other_kernels_do_not_share_an_adapter_or_labels():
    def make_solver(kernel):
        return hd.Denoiser(solve_deblurring, operator=lambda x: apply_blur(x, kernel), lam=(1e-5, 30))

    y, box, motion = add_gaussian(apply_blur(CLEAN[0]), 0.02), make_solver(BOX_KERNEL), make_solver(MOTION_KERNEL)
    predictor = hd.adapt(box, [y], [CLEAN[0]], widen=False)
    assert predictor.supports(make_solver(BOX_KERNEL), "gaussian") and not predictor.supports(motion, "gaussian")
    assert Source(box, "gaussian", "bundled-train").settings != Source(motion, "gaussian", "bundled-train").settings


def test_labels_hold_the_oracle_of_the_blurred_image(tmp_path):
    labels = label_source(Source(DEBLURRER, "gaussian", "bundled-train", 48), 1, Cache(tmp_path), jobs=1)
    x, noisy = labels.make_sample(0)
    assert np.std(noisy.image - apply_blur(x)) == pytest.approx(noisy.levels["sigma"], rel=0.05)
    assert labels.rows[0]["psnr"] == pytest.approx(hd.oracle(noisy.image, x, DEBLURRER).psnr, abs=0.01)


def test_predictors_refuse_measurements_that_are_not_an_image(tmp_path):
    operator, sigma = OPERATORS["sinogram"]
    solver = make_matrix_solver(operator)
    with pytest.raises(ValueError, match="not an image"):
        hd.adapt(solver, [add_gaussian(operator(SMALL), sigma)], [SMALL])
    labels = label_source(Source(solver, "gaussian", "bundled-train", 20, grey=True), 1, Cache(tmp_path), jobs=1)
    with pytest.raises(ValueError, match="not an image"):
        LabelDataset(labels, PerConfigurationCNN())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (apply_blur, True),
        (lambda x: x[::4, ::4], True),
        (lambda x: apply_blur(x)[2:-2, 2:-2], True),
        (lambda x: x * (np.random.default_rng(0).random(x.shape) < 0.2), True),
        (lambda x: radon(x, np.linspace(0, 180, 91), circle=False)[13:77, :64], False),  # it has the image's shape
        (lambda x: np.fft.fft2(x).real, False),
        (np.ravel, False),
    ],
)
def test_image_measurements_are_recognised(function, expected):
    assert Operator(function).returns_images((64, 64)) == expected


@pytest.mark.parametrize("name", ["sinogram", "vector", "mask"])
def test_tune_asks_for_sigma_where_it_cannot_be_estimated(name):
    operator, sigma = OPERATORS[name]
    with pytest.raises(ValueError, match="cannot be estimated.*Pass sigma="):
        hd.tune(add_gaussian(operator(SMALL), sigma), make_matrix_solver(operator), "sure")


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (lambda x: add_gaussian(apply_blur(x), 0.01), "must be linear"),
        (lambda x: x**2, "must be linear"),
        (lambda x: 0 * x, "non-zero"),
        (lambda x: x[1:], r"to shape \(19, 20\), but y has shape \(20, 20\)"),
        (lambda x: x * np.nan, "NaN"),
        (np.fft.fft2, "complex"),
    ],
)
def test_invalid_operators_raise(operator, message):
    with pytest.raises(OperatorError, match=message):
        hd.tune(SMALL, hd.Denoiser(solve_deblurring, operator=operator, lam=(1e-3, 1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hd.tune(SMALL, DEBLURRER, "nac"), "rewards reproducing the noise"),
        (lambda: hd.tune(SMALL, DEBLURRER, "nr2n"), "extrapolates"),
        (lambda: hd.tune(SMALL, DEBLURRER, "n2n", second=SMALL[1:]), "differ in shape"),
        (lambda: hd.oracle(SMALL, SMALL[1:], DEBLURRER), "differ in shape"),
        (lambda: hd.adapt(DEBLURRER, [SMALL], [SMALL[1:]]), "differ in shape"),
        (lambda: hd.denoise(SMALL, DEBLURRER), "does not support the operator"),
        (lambda: hd.solve(SMALL, DEBLURRER, lam=1, blend=0.5), "blend="),
        (lambda: hd.solve(SMALL, hd.Denoiser(lambda y, k: y[1:], k=(1, 2)), k=1), "pass operator="),
    ],
)
def test_unsupported_uses_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_parameter_may_still_be_named_operator():
    denoiser = hd.Denoiser(lambda y, operator: y * (operator == "keep"), operator={"keep", "drop"})
    assert hd.oracle(SMALL, SMALL, denoiser).params == {"operator": "keep"}
