"""`mapped-tv`: the solver against independent references, its gradient, tiling, and denoising quality."""

from copy import deepcopy

import cvxpy as cp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hyperdn_lib as hd
from hyperdn_lib.data import datasets
from hyperdn_lib.denoisers.mapped_tv import solver, tiled_solve
from hyperdn_lib.denoisers.mapped_tv.impulses import ImpulseNetwork
from hyperdn_lib.denoisers.mapped_tv.network import MapNetwork
from hyperdn_lib.denoisers.mapped_tv.solver import TERMS, merge_columns, split_columns
from hyperdn_lib.image.tiling import split_axis
from hyperdn_lib.utils.files import WEIGHTS_DIRECTORY
from tools import map_training


def make_difference_matrices(height, width):
    """Return each term's dense matrix. A row is zero if its difference would reach outside the image."""
    matrices = np.zeros((len(TERMS), height * width, height * width))
    for k, (row_offset, column_offset, order) in enumerate(TERMS):
        for row, column in np.ndindex(height, width):
            taps = {0: -1, 1: 1} if order == 1 else {-1: 1, 0: -2, 1: 1}
            taps_by_pixel = {(row + n * row_offset, column + n * column_offset): tap for n, tap in taps.items()}
            if all(0 <= a < height and 0 <= b < width for a, b in taps_by_pixel):
                for (a, b), tap in taps_by_pixel.items():
                    matrices[k, row * width + column, a * width + b] = tap
    return matrices


def make_random_problem(seed, max_weight, shape=(6, 8)):
    rng = np.random.default_rng(seed)
    y, thresholds = rng.random(shape, np.float32), rng.uniform(0.02, 0.2, shape).astype(np.float32)
    return y, (max_weight * rng.random((len(TERMS), *shape)) ** 4).astype(np.float32), thresholds


def to_solver_layout(y, c, thresholds):
    return (
        split_columns(y[:, None]),
        np.stack([split_columns(term[:, None]) for term in c]),
        split_columns(thresholds[:, None]),
    )


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from([0.1, 4, 40]), st.sampled_from([6, 3, 1]), st.sampled_from([8, 7, 2, 1]))
def test_solver_matches_cvxpy(seed, max_weight, height, width):
    y, c, thresholds = make_random_problem(seed, max_weight)
    data, split_weights, split_thresholds = to_solver_layout(y, c, thresholds)
    solver.zero_outside_terms(split_weights, height, width)
    actual = tiled_solve.solve_problem(data, split_weights, split_thresholds, 1e-5)[:height, :width].ravel()
    y, thresholds, u = y[:height, :width].ravel(), thresholds[:height, :width].ravel(), cp.Variable(height * width)
    penalties = [
        (term_weights[:height, :width].ravel() * thresholds**2 / 2) @ cp.huber(cp.multiply(1 / thresholds, matrix @ u))
        for term_weights, matrix in zip(c, make_difference_matrices(height, width), strict=True)
    ]
    cp.Problem(cp.Minimize(cp.sum_squares(u - y) / 2 + sum(penalties))).solve("CLARABEL")
    assert np.abs(actual - u.value).max() < 3e-4


def test_implicit_gradient_matches_unrolled_solver():
    y, c, thresholds = make_random_problem(0, 0.5)
    matrices, delta = torch.tensor(make_difference_matrices(*y.shape)), torch.tensor(thresholds.ravel())
    weights, u = torch.tensor(c, dtype=float, requires_grad=True), (data := torch.tensor(y.ravel(), dtype=float))
    for _ in range(1500):
        huber_gradients = weights.flatten(1) * (matrices @ u).clamp(-delta, delta)
        u = u - 0.03 * (u - data + torch.einsum("kij,ki->j", matrices, huber_gradients))
    u.square().sum().backward()

    data, split_weights, split_thresholds = map(torch.tensor, to_solver_layout(y, c, thresholds))
    actual = map_training.DifferentiableSolver.apply(data, split_weights.requires_grad_(), split_thresholds, 1e-5)
    actual.square().sum().backward()
    assert merge_columns(actual.detach().numpy()).ravel() == pytest.approx(u.detach().numpy(), abs=1e-5)
    gradient = np.stack([merge_columns(term)[:, 0] for term in split_weights.grad.numpy()])
    assert gradient == pytest.approx(weights.grad.numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("network_class", "train"),
    [(MapNetwork, map_training.train_map_network), (ImpulseNetwork, map_training.train_impulse_network)],
)
def test_training_changes_the_weights_and_resumes_from_checkpoint(network_class, train, tmp_path):
    initial = network_class()
    first, resumed = deepcopy(initial), deepcopy(initial)
    for network in (first, resumed):
        train(network, "bundled-train", 3, tmp_path)
    assert torch.equal(first.head.weight, resumed.head.weight) and first.head.weight.isfinite().all()
    assert not torch.equal(first.head.weight, initial.head.weight) and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(("sigma", "min_gain_db"), [(0.02, 0.2), (0.08, 1), (0.2, 1)])
def test_converged_result_beats_colour_tv_oracle(sigma, min_gain_db):
    x = datasets.Crop("bundled-test", "motorcycle_left", 0, 330, 400, 200).load_pixels()
    y = hd.add_noise(x, "gaussian", 0, sigma=sigma).image
    result = hd.denoise(y)
    exact = hd.solve(y, "mapped-tv", **result.params, tol=1e-5)
    assert result.denoiser == "mapped-tv" and np.sqrt(np.mean((result.image - exact) ** 2)) < 1e-3
    assert hd.psnr(exact, x) == pytest.approx(hd.psnr(result.image, x), abs=0.02)
    assert hd.psnr(exact, x) > hd.oracle(y, x, "colour-tv").psnr + min_gain_db


def test_weight_map_scales_with_noise_intensity_and_strength(photo):
    level = np.linspace(0.015, 0.15, 256, dtype=np.float32)[:, None]
    y = photo + level * np.random.default_rng(0).standard_normal(photo.shape, np.float32)
    result = hd.denoise(y)
    assert result.weights.shape == y.shape[:2] and result.weights[:, -40:].mean() > 3 * result.weights[:, :40].mean()
    assert hd.psnr(result.image, photo) > hd.oracle(y, photo, "colour-tv").psnr + 1
    assert hd.denoise(y, strength=0.5).weights == pytest.approx(result.weights / 2, rel=1e-4)
    assert hd.denoise(255 * y).weights.mean() == pytest.approx(255 * result.weights.mean(), rel=0.1)
    assert not hd.denoise(y, strength=0).weights.any()
    frames = hd.denoise(torch.tensor(y[:40, :48]).permute(2, 0, 1)[:, None])
    assert isinstance(frames.weights, torch.Tensor) and frames.weights.shape == (3, 40, 48)


def test_tiled_result_matches_single_tile(photo, monkeypatch):
    y = hd.add_noise(photo[:251, :243], "gaussian", 0, sigma=0.15).image
    single_tile = hd.solve(y, "mapped-tv", lam=1)
    monkeypatch.setattr(tiled_solve, "TILE_SIZE", 80)
    assert len(split_axis(243, 80, tiled_solve.TILE_MARGIN, balanced=True)) == 3
    difference = hd.solve(y, "mapped-tv", lam=1) - single_tile
    assert max(np.sqrt(np.square(difference).mean(axis=(axis, 2))).max() for axis in (0, 1)) < 0.5 / 255


@given(st.integers(1, 20), st.integers(1, 20), st.sampled_from([(), (1,), (2,), (3,), (4,)]))
def test_any_shape_preserves_the_mean(height, width, channels):
    y = np.random.default_rng(0).random((height, width, *channels), np.float32)
    u = hd.solve(y, "mapped-tv", lam=1)
    assert u.shape == y.shape and u.mean(axis=(0, 1)) == pytest.approx(y.mean(axis=(0, 1)), abs=2e-3)


@pytest.mark.parametrize("option", [{"impulses": True}, {"despeckle": 0.01}, {"despike": 0.01}])
def test_impulse_options_remove_impulses_in_every_tile(option, photo, monkeypatch):
    y = hd.add_noise(photo, "bw-impulse", 0, amount=0.01).image
    monkeypatch.setattr(tiled_solve, "TILE_SIZE", 120)
    assert hd.psnr(hd.solve(y, "mapped-tv", lam=1, **option), photo) > hd.psnr(y, photo) + 10


def test_intensity_range_is_inferred_without_levels(crop):
    y = hd.add_noise(crop, "gaussian", 0, sigma=0.1).image
    unit_range_psnr = hd.psnr(hd.solve(y, "mapped-tv", lam=1), crop)
    assert hd.psnr((hd.solve(20 * y + 280, "mapped-tv", lam=1) - 280) / 20, crop) > unit_range_psnr - 0.3


def test_grey_image_stored_as_rgb_matches_grey(crop):
    y = hd.add_noise(crop[..., 1], "gaussian", 0, sigma=0.1).image
    assert np.abs(hd.denoise(np.dstack([y] * 3)).image - hd.denoise(y).image[..., None]).max() < 2e-3


def test_weights_file_is_small_and_invalid_arguments_raise(crop):
    assert (
        sum((WEIGHTS_DIRECTORY / f"{name}.safetensors").stat().st_size for name in ("maps", "impulses", "blind")) < 3e6
    )
    with pytest.raises(ValueError, match="impulses must be"):
        hd.solve(crop, "mapped-tv", lam=1, impulses="no")
    with pytest.raises(ValueError, match="sigma must be"):
        hd.solve(crop, "mapped-tv", lam=1, sigma=-1)
    with pytest.raises(TypeError, match="takes lam"):
        hd.solve(crop, "mapped-tv", lam=1, chroma=1)
