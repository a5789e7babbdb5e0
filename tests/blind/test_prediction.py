import numpy as np
import pytest

import hyperdn_lib as hd


@pytest.mark.parametrize("sigma", [0.5, 1, 2, 120])
def test_prediction_is_near_the_oracle_outside_the_range_of_the_paper(sigma, photo):
    x = photo[:96, :96]
    y = hd.add_noise(x, "gaussian", 0, sigma=sigma / 255).image
    params, tol = hd.predict(y, "l2-tv"), sigma / 255 / 100
    scaled = [{name: factor * value for name, value in params.items()} for factor in 2 ** np.arange(-3, 3.5, 0.5)]
    best = max(hd.psnr(hd.solve(y, "l2-tv", **candidate, tol=tol), x) for candidate in scaled)
    assert hd.psnr(hd.solve(y, "l2-tv", **params), x) > best - 0.15
