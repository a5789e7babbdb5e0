import os
import subprocess
import sys

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from skimage.restoration import denoise_tv_chambolle

import hyperdn_lib as hd
from hyperdn_lib import denoisers
from hyperdn_lib.denoisers.tv import kernels, primal_dual, variational
from hyperdn_lib.image.conversion import OPPONENT

CAMERA = {"gain": 0.03, "read_noise": 0.04}
CASES = [
    ("l2-tv", "gaussian", {"lam": 0.08}),
    ("l2-tgv", "gaussian", {"lam": 0.08, "gamma": 1.3}),
    ("huber-tv", "bw-impulse+gaussian", {"delta": 0.05, "lam": 0.035}),
    ("huber-tgv", "bw-impulse+gaussian", {"delta": 0.05, "lam": 0.035, "gamma": 1.7}),
    ("nll-tv", "poisson-gaussian", {"lam": 5.0, **CAMERA}),
    ("nll-tgv", "poisson-gaussian", {"lam": 5.0, "gamma": 1.0, **CAMERA}),
]


def compute_rms_difference(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def make_difference_matrix(n):
    return sp.diags([[-1.0] * (n - 1) + [0], [1.0] * (n - 1)], [0, 1], (n, n))


def minimise_with_cvxpy(y, u, lam, delta=None, gamma=None, gain=None, read_noise=None):
    """Return the objective's minimum over TGV's vector field and, if it is a cvxpy variable, over `u`."""
    dx, dy = (
        sp.kron(sp.eye(len(y)), make_difference_matrix(y.shape[1])),
        sp.kron(make_difference_matrix(len(y)), sp.eye(y.shape[1])),
    )
    y = y.ravel().astype(float)
    if gain:
        shift = read_noise**2 / gain
        data = cp.sum(cp.kl_div(np.maximum(y + shift, 0), u + shift)) / gain
    else:
        data = cp.sum(cp.huber(u - y, delta or 10)) / 2

    def sum_norms(*components):
        return cp.sum(cp.norm(cp.vstack(components), axis=0))

    prior = sum_norms(dx @ u, dy @ u)
    if gamma:
        v, w = cp.Variable(y.size), cp.Variable(y.size)
        prior = sum_norms(dx @ u - v, dy @ u - w) + gamma * sum_norms(dx @ v, dy @ w, (dy @ v + dx @ w) / np.sqrt(2))
    return cp.Problem(cp.Minimize(data + lam * prior)).solve(cp.CLARABEL)


@pytest.mark.parametrize(("name", "noise", "params"), CASES)
def test_objective_matches_cvxpy(name, noise, params, crop):
    y = hd.add_noise(crop[10:22, 15:30, 1], noise, 7).image
    exact, actual = cp.Variable(y.size), hd.solve(y, name, **params).ravel()
    minimum = minimise_with_cvxpy(y, exact, **params)
    assert minimise_with_cvxpy(y, cp.Constant(actual.astype(float)), **params) == pytest.approx(minimum, rel=1e-3)
    assert compute_rms_difference(actual, exact.value) < 1e-3


def test_l2_tv_matches_chambolle(crop):
    y = hd.add_noise(crop, "gaussian", 0, sigma=0.1).image
    expected = denoise_tv_chambolle(y, weight=0.08, eps=1e-9, max_num_iter=3000, channel_axis=-1)
    assert compute_rms_difference(hd.solve(y, "l2-tv", lam=0.08, tol=3e-4), expected) < 3e-4


@pytest.mark.parametrize(
    ("name", "noise"), [case[:2] for case in CASES] + [("huber-tv", "bw-impulse"), ("huber-tgv", "rgb-impulse")]
)
def test_default_tolerance_converges_across_search_range(name, noise, crop):
    space, rng = denoisers.get_denoiser(name).space, np.random.default_rng(0)
    for seed, point in enumerate(
        [space.lower, space.upper, *rng.uniform(space.lower, space.upper, (6, len(space.lower)))]
    ):
        noisy = hd.add_noise(crop, noise, seed)
        params = space.decode_point(point) | noisy.observed
        u, exact = hd.solve(noisy.image, name, **params), hd.solve(noisy.image, name, **params, iterations=10_000)
        assert compute_rms_difference(u, exact) < 1e-3, params
        assert hd.psnr(u, crop) == pytest.approx(hd.psnr(exact, crop), abs=0.01), params


@pytest.mark.parametrize("sigma", [0.1, 0.2])
@pytest.mark.parametrize("tol", [1e-3, 3e-4])
def test_l2_tv_stops_near_tolerance(sigma, tol, crop):
    y, lam = hd.add_noise(crop, "gaussian", 0, sigma=sigma).image, 0.7 * sigma
    exact = denoise_tv_chambolle(y, weight=lam, eps=1e-12, max_num_iter=10_000, channel_axis=-1)
    assert tol / 4 < compute_rms_difference(hd.solve(y, "l2-tv", lam=lam, tol=tol), exact) < tol


@pytest.mark.parametrize("shape", [(2, 2), (1, 15), (3, 2), (17, 1), (6, 9)])
@pytest.mark.parametrize("lam", [0.05, 0.3, 2, 10])
def test_l2_tv_reaches_tolerance_on_tiny_ramp(shape, lam):
    y = np.indices(shape).sum(axis=0) / sum(shape)
    exact = cp.Variable(y.size)
    minimise_with_cvxpy(y, exact, lam)
    assert compute_rms_difference(hd.solve(y, "l2-tv", lam=lam).ravel(), exact.value) < 1e-3


@given(v=st.floats(-1, 2), y=st.floats(0, 1), t=st.floats(1e-3, 30), delta_or_shift=st.floats(1e-3, 2))
def test_prox_operators_match_brute_force_minimisation(v, y, t, delta_or_shift):
    def minimise_prox_objective(data, low):
        return minimize_scalar(lambda u: (u - v) ** 2 / 2 + t * data(u), bounds=(low, 3), options={"xatol": 1e-8}).x

    huber = minimise_prox_objective(
        lambda u: (
            (u - y) ** 2 / 2 if abs(u - y) < delta_or_shift else delta_or_shift * (abs(u - y) - delta_or_shift / 2)
        ),
        -2,
    )
    poisson = minimise_prox_objective(lambda u: u - (y + delta_or_shift) * np.log(u + delta_or_shift), -delta_or_shift)
    assert kernels.apply_huber_prox(*np.float32([v, y, t, t * delta_or_shift])) == pytest.approx(huber, abs=1e-4)
    assert kernels.apply_poisson_prox(*np.float32([v, y, t, delta_or_shift])) == pytest.approx(poisson, abs=1e-4)


@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 9), st.sampled_from([(), (1,), (3,)])),
    name=st.sampled_from(list(denoisers.DENOISERS)),
)
def test_any_shape_is_preserved_and_constant_image_is_unchanged(shape, name):
    space, shape = denoisers.get_denoiser(name).space, (*shape[:2], *shape[2])
    params = space.decode_point((space.lower + space.upper) / 2) | (CAMERA if "nll" in name else {})
    y = np.random.default_rng(0).random(shape, np.float32)
    before, u = y.copy(), hd.solve(y, name, **params)
    assert (u.shape, u.dtype) == (shape, np.float32) and np.isfinite(u).all() and np.array_equal(y, before)
    # The Bregman solver initialises each channel from the previous one, as scikit-image does. DiffPIR is stochastic.
    if name not in ("l2-tv-bregman", "diffpir"):
        assert hd.solve(np.full(shape, 0.3), name, **params) == pytest.approx(0.3, abs=1e-4)


@pytest.mark.parametrize(("name", "noise", "params"), CASES)
def test_channels_are_independent_and_transpose_commutes(name, noise, params, crop):
    y = hd.add_noise(crop[:31], noise, 0).image
    assert compute_rms_difference(hd.solve(y, name, **params)[..., 1], hd.solve(y[..., 1].T, name, **params).T) < 1e-3


@pytest.mark.parametrize("lam", [1e-30, 1e-6, 1e3, 1e30])
def test_extreme_weights_give_finite_results(lam, crop):
    y = hd.add_noise(crop, "gaussian", 0).image
    assert compute_rms_difference(hd.solve(y, "l2-tv", lam=lam), y if lam < 1 else y.mean(axis=(0, 1))) < 1e-3
    for name, _, params in CASES:
        assert np.isfinite(hd.solve(y[:16, :16], name, **params | {"lam": lam})).all()


@pytest.mark.parametrize("gamma", [0, 1.5])
def test_banded_solver_matches_single_band(gamma):
    y = np.random.default_rng(0).random((1000, 300), np.float32)
    banded, single_band = primal_dual.Solver(y, gamma > 0), primal_dual.Solver(y.T.copy(), gamma > 0)
    assert (len(banded.bands), len(single_band.bands)) == (4, 1)
    for solver in (banded, single_band):
        solver.run_iterations(43, 0.01, primal_dual.Model(0.3, np.inf, gamma))
    assert np.abs(banded.get_image() - single_band.get_image().T).max() < 1e-4


def test_per_channel_solve_matches_joint_solve(crop, monkeypatch):
    y = hd.add_noise(crop, "gaussian", 0).image
    joint = hd.solve(y, "l2-tv", lam=0.1)
    monkeypatch.setattr(variational, "MAX_JOINT_SIZE", 10)
    assert compute_rms_difference(hd.solve(y, "l2-tv", lam=0.1), joint) < 5e-4


def test_colour_tv_matches_chambolle_in_opponent_basis(crop):
    y, basis = hd.add_noise(crop, "gaussian", 0, sigma=0.1).image, OPPONENT
    planes = [
        denoise_tv_chambolle(y.astype(float) @ row, lam, 1e-13, 5000)
        for row, lam in zip(basis, (0.05, 0.15, 0.15), strict=True)
    ]
    assert basis @ basis.T == pytest.approx(np.eye(3), abs=1e-6)
    assert compute_rms_difference(hd.solve(y, "colour-tv", lam=0.05, chroma=0.15), np.stack(planes, -1) @ basis) < 1e-3
    assert hd.oracle(y, crop, "colour-tv").psnr > hd.oracle(y, crop, "l2-tv").psnr + 1


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("l3-tv", {}, "unknown denoiser"),
        ("l2-tv", {"lamda": 0.1}, "takes lam; got lamda"),
        ("l2-tv", {"lam": -1}, "lam must be a positive"),
        ("l2-tv", {"lam": "0.1"}, "lam must be a positive"),
        ("l2-tgv", {"lam": 1, "gamma": 0}, "gamma must be a positive"),
        ("l2-tv", {"lam": 1, "iterations": 0}, "iterations"),
        ("nll-tv", {"lam": 1}, "needs gain"),
    ],
)
def test_invalid_arguments_raise(name, params, message, crop):
    with pytest.raises((ValueError, TypeError), match=message):
        hd.solve(crop, name, **params)


@pytest.mark.slow
def test_cached_kernels_match_freshly_compiled_kernels(tmp_path):
    code = "import zlib, numpy as np, hyperdn_lib as hd; y = np.random.default_rng(0).random((40, 40, 3))\n"
    code += "print(zlib.crc32(hd.solve(y, 'huber-tgv', lam=0.05, delta=0.08, gamma=1.5)))"
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "check": True, "capture_output": True}
    fresh, cached = (subprocess.run([sys.executable, "-c", code], **options).stdout for _ in range(2))
    assert fresh == cached and any(tmp_path.rglob("*.nbc"))
