from itertools import product

import numpy as np
import pytest
import torch
from scipy.special import expit
from skimage import data

import hyperdn_lib as hd
from hyperdn_lib.denoisers import dequip

PARAMS = {"p": 0.1, "F": 2.5, "d": 30.0, "T": 50.0}


def solve_reference(y, p, F, d, T):
    """Evaluate DeQuIP's definition with loops in float64. Only pixels far from the border are valid."""
    y, total, count = 255 * y.astype(float), np.zeros(y.shape), np.zeros(y.shape)
    laplacian_1d = np.diag([1, 2, 2, 2, 2, 2, 1]) - np.eye(7, k=1) - np.eye(7, k=-1)
    laplacian = np.kron(laplacian_1d, np.eye(7)) + 1.01 * np.kron(np.eye(7), laplacian_1d)

    def extract_centred_patch(i, j):
        return (y[i : i + 7, j : j + 7] - y[i : i + 7, j : j + 7].mean()).ravel()

    for i, j in product(*(range(8, side - 13, 3) for side in y.shape)):
        offsets = [(a, b) for a, b in product(range(-7, 8), repeat=2) if a or b]
        V = extract_centred_patch(i, j) + p * sum(
            np.abs(extract_centred_patch(i, j) - extract_centred_patch(i + a, j + b)) / (a * a + b * b)
            for a, b in offsets
        )
        basis = np.linalg.eigh(np.diag(V) + F * V.max() * laplacian)[1]
        c = extract_centred_patch(i, j) @ basis
        c *= expit(d - np.arange(49) - 0.5) * expit(4 * (np.abs(c) / T - 1))
        total[i : i + 7, j : j + 7] += (basis @ c).reshape(7, 7) + y[i : i + 7, j : j + 7].mean()
        count[i : i + 7, j : j + 7] += 1
    return total / np.maximum(count, 1) / 255


@pytest.fixture(scope="module")
def noisy(crop):
    return hd.add_noise(crop[:40, :36, 1], "gaussian", 0, sigma=0.08).image


def test_dequip_matches_reference_for_any_batch_size(noisy, monkeypatch):
    u = hd.solve(noisy, "dequip", **PARAMS)
    np.testing.assert_allclose(u[12:28, 12:22], solve_reference(noisy, **PARAMS)[12:28, 12:22], atol=3e-4)
    monkeypatch.setattr(dequip, "BATCH_SIZE", 25)
    np.testing.assert_allclose(hd.solve(noisy, "dequip", **PARAMS), u, atol=1e-5)


@pytest.mark.parametrize("name", PARAMS)
def test_gradients_match_finite_differences(name, noisy):
    """The output is projected on a random direction, so that every pixel contributes to the gradient."""
    y = torch.tensor(noisy[:16, :16]).double()
    direction = torch.tensor(np.random.default_rng(0).standard_normal(y.shape))

    def compute_loss(values):
        return (dequip.solve_dequip(y, **values) * direction).sum()

    values = {key: torch.tensor(value, dtype=torch.float64, requires_grad=True) for key, value in PARAMS.items()}
    (gradient,), step = torch.autograd.grad(compute_loss(values), values[name]), 1e-6 * PARAMS[name]
    loss_above, loss_below = (compute_loss(values | {name: values[name] + sign * step}).item() for sign in (1, -1))
    assert gradient.item() == pytest.approx((loss_above - loss_below) / (2 * step), rel=1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (9, 8, 3)])
def test_constant_image_is_unchanged(shape):
    np.testing.assert_allclose(hd.solve(np.full(shape, 0.3), "dequip", **PARAMS), 0.3, atol=1e-5)


def test_n2n_tuning_beats_gaussian_blur_oracle():
    x = data.camera()[100:148, 230:278] / 255
    y, second = (hd.add_noise(x, "gaussian", seed, sigma=0.06).image for seed in (0, 1))
    tuned = hd.tune(y, "dequip", "n2n", second=second, optimiser="gradient")
    assert hd.psnr(tuned.image, x) > hd.oracle(y, x, "gaussian-blur").psnr + 1
