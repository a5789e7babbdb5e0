import numpy as np
import pytest
from skimage.restoration import denoise_tv_bregman

import hyperdn_lib as hd
from hyperdn_lib.denoisers.search_space import Hyperparameter


@pytest.mark.parametrize("lam", [0.004, 0.1, 1.5])
@pytest.mark.parametrize("window", [np.s_[:, :31], np.s_[:20], np.s_[:, :, 0], np.s_[:2, :3], np.s_[:, :2]])
def test_bregman_matches_scikit_image(lam, window, crop):
    y = hd.add_noise(crop[window], "gaussian", 0).image
    expected = denoise_tv_bregman(y, weight=1 / (2 * lam), channel_axis=-1 if y.ndim == 3 else None)
    assert np.abs(hd.solve(y, "l2-tv-bregman", lam=lam) - expected).max() < 1e-5


def compute_gradient(u):
    return np.stack([np.diff(u, axis=axis, append=u.take([-1], axis)) for axis in (0, 1)])


def compute_divergence(p):
    return sum(np.diff(np.delete(p[axis], -1, axis), axis=axis, prepend=0, append=0) for axis in (0, 1))


@pytest.mark.parametrize(("delta", "lam"), [(0.01, 0.006), (0.05, 0.03), (0.3, 0.2)])
@pytest.mark.parametrize("window", [np.s_[:, :31], np.s_[:1, :5]])
def test_admm_matches_fft_reference(delta, lam, window, crop):
    noisy = hd.add_noise(crop[window], "rgb-impulse+gaussian", 0).image
    y = noisy[..., 1].astype(float)
    rows, columns = (2 - 2 * np.cos(2 * np.pi * np.arange(length) / length) for length in y.shape)
    d = b = np.zeros((2, *y.shape))
    w = c = np.zeros(y.shape)
    for _ in range(100):
        divergence = sum((d - b)[axis] - np.roll((d - b)[axis], 1, axis) for axis in (0, 1))
        u = np.fft.ifft2(np.fft.fft2(5 * (y + w - c) - 2 * divergence) / (5 + 2 * np.add.outer(rows, columns)))
        u = u.real.clip(0, 1)
        g, r = np.stack([np.roll(u, -1, axis) - u for axis in (0, 1)]) + b, u - y + c
        d = g * np.maximum(1 - lam / 2 / np.maximum(np.hypot(*g), 1e-12), 0)
        w = np.where(abs(r) < 1.2 * delta, r / 1.2, r - 0.2 * delta * np.sign(r))
        b, c = g - d, r - w
    assert np.abs(hd.solve(noisy, "huber-tv-admm", delta=delta, lam=lam)[..., 1] - u).max() < 2e-4


@pytest.mark.parametrize("term", ["l2", "huber", "nll"])
def test_tgv_120_matches_primal_dual_reference(term, crop):
    y = hd.add_noise(crop[:, :31, 0], "poisson", 0, gain=0.02).image.astype(float)
    params = {"l2": {"lam": 0.07}, "huber": {"lam": 0.05, "delta": 0.08}, "nll": {"lam": 6, "gain": 0.02}}[term]
    step, lam = 12**-0.5, params["lam"] * (0.02 * y.mean() if term == "nll" else 1)
    u, v, p, q = y, np.zeros((2, *y.shape)), 0, 0
    u_bar, v_bar, dual_step = u, v, 2 / (17 + 33**0.5) / step  # the operator's squared norm is (17 + √33)/2
    for _ in range(120):
        p = p + dual_step * (compute_gradient(u_bar) - v_bar)
        p /= np.maximum(np.hypot(*p) / lam, 1)
        jacobian = np.stack([compute_gradient(component) for component in v_bar])
        q = q + dual_step * (jacobian + jacobian.swapaxes(0, 1)) / 2
        q /= np.maximum(np.sqrt((q**2).sum(axis=(0, 1))) / (1.5 * lam), 1)
        z, max_move, t = u + step * compute_divergence(p), step * params.get("delta", np.inf), step * y.mean()
        if term == "nll":
            new = (z - t + np.sqrt((z - t) ** 2 + 4 * t * y)) / 2
        else:
            new = z - np.clip((z - y) * step / (1 + step), -max_move, max_move)
        move = step * (p + np.stack([compute_divergence(row) for row in q]))
        u, u_bar, v, v_bar = new, 2 * new - u, v + move, v + 2 * move
    assert np.abs(hd.solve(y, f"{term}-tgv-120", gamma=1.5, **params) - u.clip(0, 1)).max() < 1e-4


@pytest.mark.parametrize("solver", ["huber-tv-admm", "huber-tgv-120"])
def test_gaussian_noise_oracle_selects_start_of_delta_ridge(solver, crop):
    y = hd.add_noise(crop, "gaussian", 0, sigma=0.1).image
    best = hd.oracle(y, crop, solver)
    assert 2 < best.params["delta"] / best.params["lam"] < 3.6
    assert hd.psnr(hd.solve(y, solver, **best.params | {"delta": 10}), crop) < best.psnr + 0.02


@pytest.mark.parametrize(
    ("solver", "noise"),
    [
        ("huber-tv-admm", "rgb-impulse+gaussian"),
        ("l2-tgv-120", "gaussian"),
        ("huber-tgv-120", "bw-impulse"),
        ("nll-tgv-120", "poisson"),
    ],
)
def test_approximate_search_matches_exact_search(solver, noise, crop):
    noisy = hd.add_noise(crop, noise, 0)
    approximate = hd.oracle(noisy.image, crop, solver, **noisy.observed)
    exact = hd.oracle(noisy.image, crop, solver, precision=0.001, **noisy.observed)
    assert 0 < np.abs(approximate.surface - exact.surface).mean() < 0.02
    assert approximate.psnr == pytest.approx(exact.psnr, abs=0.005)
    for result in (approximate, exact):
        assert result.psnr == pytest.approx(hd.psnr(hd.solve(noisy.image, solver, **result.params), crop), abs=1e-5)


def test_tgv_120_converges_only_for_large_delta(crop):
    y = hd.add_noise(crop, "rgb-impulse", 0).image

    def measure_distance(delta):
        params = {"delta": delta, "lam": 0.6 * delta, "gamma": 1.5}
        return np.sqrt(np.mean((hd.solve(y, "huber-tgv-120", **params) - hd.solve(y, "huber-tgv", **params)) ** 2))

    assert measure_distance(0.1) < 0.005 and measure_distance(0.002) > 0.05


def test_tie_break_penalty_shifts_the_optimum():
    """PSNR is 30 − 10z², so a penalty of 2 dB per unit of z moves the optimum to z = −0.1."""
    x, hyperparameter = np.tri(8) / 2, Hyperparameter("z", (-1, -0.5, 0, 0.5, 1), "linear", tie_break_penalty=2)
    best = hd.oracle(x, x, hd.Denoiser(lambda y, z: y + 10 ** ((10 * z**2 - 30) / 20), hyperparameter))
    assert (best.params["z"], best.psnr) == pytest.approx((-0.1, 29.9), abs=0.01)
