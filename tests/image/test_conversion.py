import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio

import hyperdn_lib as hd
from hyperdn_lib.image.conversion import to_float32


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, ">u2"])
def test_integers_are_scaled_by_dtype_maximum(dtype):
    assert to_float32(np.array([[0, np.iinfo(dtype).max]], dtype)).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros(5), "H×W"),
        (np.zeros((0, 4)), "at least one pixel"),
        (np.zeros((3, 20, 20)), "channels-first"),
        (np.zeros((4, 4), complex), "floats or integers"),
        (np.zeros((8, 20, 20)), "channel_axis"),
        (np.array([[0, np.nan]]), "NaN"),
        (np.array([[0, 1e300]]), "infinite"),
        (np.float32([[0, -3.4e38]]), "huge"),
    ],
)
def test_invalid_images_raise(image, message):
    with pytest.raises(ValueError, match=message):
        hd.solve(image, "l2-tv", lam=0.1)


def test_psnr_matches_scikit_image_on_clipped_estimate(crop):
    y = hd.add_noise(crop, "gaussian", 0, sigma=0.3).image
    assert hd.psnr(y, crop) == pytest.approx(peak_signal_noise_ratio(crop, y.clip(0, 1), data_range=1), abs=1e-4)
    assert y.max() > 1
