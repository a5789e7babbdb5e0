import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hyperdn_lib as hd
from hyperdn_lib.denoisers import get_denoiser
from hyperdn_lib.search.grid import evaluate_grid, find_spline_peaks, iterate_serpentine
from hyperdn_lib.search.optimisers import maximise_trust_region


@pytest.mark.parametrize(
    ("name", "noise", "point_counts"),
    [
        ("l2-tv", "gaussian", [150]),
        ("nll-tv", "poisson", [150]),
        ("l2-tv-bregman", "gaussian", [150]),
        ("l2-tgv", "gaussian", [60, 4]),
        ("huber-tv", "bw-impulse", [50, 6]),
        ("huber-tv", "bw-impulse+gaussian", [20, 20]),
    ],
)
def test_both_methods_match_a_dense_grid(name, noise, point_counts, crop):
    noisy, space = hd.add_noise(crop, noise, 7), get_denoiser(name).space

    def compute_psnr(params):
        return hd.psnr(hd.solve(noisy.image, name, **params | noisy.observed), crop)

    dense = evaluate_grid(
        lambda z: compute_psnr(space.decode_point(z)),
        list(map(np.linspace, space.lower, space.upper, point_counts, strict=True)),
    )
    for method in ("newton", "grid"):
        result = hd.oracle(noisy.image, crop, name, method=method, **noisy.observed)
        assert result.psnr > dense.max() - 0.01
        assert result.psnr == pytest.approx(compute_psnr(result.params), abs=1e-4)


def test_surface_holds_the_psnr_at_each_grid_point(crop):
    y = hd.add_noise(crop, "bw-impulse+gaussian", 7).image
    result = hd.oracle(y, crop, "huber-tv")
    expected = [
        [hd.psnr(hd.solve(y, "huber-tv", delta=ratio * lam, lam=lam), crop) for lam in result.grid["lam"]]
        for ratio in result.grid["delta/lam"]
    ]
    assert result.surface == pytest.approx(np.array(expected), abs=0.3)
    assert np.abs(result.surface - expected).mean() < 0.05


@given(centre=st.lists(st.floats(-1.3, 1.3), min_size=1, max_size=3))
def test_trust_region_maximises_a_correlated_peak(centre):
    axes = [np.linspace(-1, 1, 6)] * len(centre)

    def compute_score(z):
        offset = np.moveaxis(np.asarray(z), -1, 0) - np.reshape(centre, (-1, *[1] * (np.ndim(z) - 1)))
        return -10 * np.log10(1 + (offset**2).sum(0) + 3 * offset.sum(0) ** 2)

    dense = compute_score(np.stack(np.meshgrid(*[np.linspace(-1, 1, 61)] * len(centre)), -1)).max()
    start = find_spline_peaks(evaluate_grid(compute_score, axes)[None], axes)[0]
    assert maximise_trust_region(compute_score, start, axes, 0.003)[1] > dense - 0.01


def test_serpentine_order_visits_each_index_once_in_unit_steps():
    path = np.array(list(iterate_serpentine((3, 4, 2))))
    assert len(np.unique(path, axis=0)) == len(path) == 24 and (np.abs(np.diff(path, axis=0)).sum(1) == 1).all()


def test_invalid_arguments_raise(crop):
    with pytest.raises(ValueError, match="differ in shape"):
        hd.oracle(crop, crop[1:], "l2-tv")
    with pytest.raises(TypeError, match="takes no gain"):
        hd.oracle(crop, crop, "l2-tv", gain=0.1)
