from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hyperdn_lib as hd
from hyperdn_lib import denoisers
from hyperdn_lib.denoisers.search_space import Hyperparameter, SearchSpace


@given(name=st.sampled_from(list(denoisers.DENOISERS)), fraction=st.floats(0, 1))
def test_encode_params_inverts_decode_point(name, fraction):
    space = denoisers.get_denoiser(name).space
    point = space.lower + fraction * (space.upper - space.lower)
    assert space.encode_params(space.decode_point(point)) == pytest.approx(point)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y, h: 1 / 0, "h=0.5.*ZeroDivisionError"),
        (lambda y, h: y * np.nan, "NaN"),
        (lambda y, h: y[1:], "changed the shape"),
        (lambda y, h: None, "changed the shape"),
    ],
)
def test_faulty_function_raises_with_the_cause(function, message, crop):
    with pytest.raises(ValueError, match=message):
        hd.solve(crop, hd.Denoiser(function, h=(0.1, 1)), h=0.5)


@pytest.mark.parametrize("ranges", [{}, {"h": 3}, {"h": (1, 0.1)}, {"h": (0, 1)}, {"h": (1, 2, "cubic")}])
def test_invalid_ranges_raise(ranges):
    with pytest.raises(ValueError, match="range|scale"):
        hd.Denoiser(lambda y, h: y, **ranges)


def test_in_place_function_does_not_modify_the_input(crop):
    y = crop.copy()
    result = hd.oracle(y, crop * 0.5, hd.Denoiser(lambda y, k: np.multiply(y, k, out=y), k=(0, 2, "linear")))
    assert np.array_equal(y, crop) and result.params["k"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("direction", "expected"), [(1, (0.1, 1, 5, 30)), (-1, (0.1 / 30, 0.02, 0.1, 1))])
def test_expand_range_extends_one_grid_of_a_copy(direction, expected):
    space = SearchSpace([Hyperparameter("gamma", (1, 2), "linear"), Hyperparameter("lam", (0.1, 1))])
    expanded = space.expand_range(1, direction)
    assert 10 ** expanded.axes[1] == pytest.approx(expected)
    assert expanded.axes[0].tolist() == [1, 2] and space.hyperparameters[1].grid == (0.1, 1)


def test_bound_values_keep_the_stored_format():
    def blur(y, width, factor=2, *, mode="wrap"):
        return y

    function = partial(blur, mode="edge", factor=(8, None))
    assert hd.Denoiser(function, width=(1, 2)).bound_values == "blur, 0=2, factor=(8, None), mode=edge"
