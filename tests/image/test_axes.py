import numpy as np
import pytest

from hyperdn_lib.image.axes import ImageStack, get_channel_groups
from hyperdn_lib.image.frames import iterate_frames


@pytest.mark.parametrize(
    ("channel_count", "has_colour", "expected"),
    [
        (1, None, [[0]]),
        (2, None, [[0], [1]]),
        (3, None, [[0, 1, 2]]),
        (3, False, [[0], [1], [2]]),
        (4, None, [[0, 1, 2], [3]]),
        (5, None, [[0], [1], [2], [3], [4]]),
        (5, True, [[0, 1, 2], [3], [4]]),
    ],
)
def test_channel_groups(channel_count, has_colour, expected):
    channels = list(range(channel_count))
    assert [channels[group] for group in get_channel_groups(channel_count, has_colour)] == expected


def test_each_frame_and_its_reference_are_normalised_by_the_frames_own_range():
    x = np.tri(32, dtype=np.float32)
    y = x + np.random.default_rng(0).normal(0, 0.01, x.shape).astype(np.float32)
    stack = ImageStack(np.stack([y, 255 * y]), channel_axis=None)
    frames = list(iterate_frames(stack, reference=np.stack([x, 255 * x])))
    assert [frame.intensity_range.white for frame in frames] == [1, 255]
    for frame in frames:
        assert frame.normalised == pytest.approx(y, abs=1e-6)
        assert frame.normalised_reference == pytest.approx(x)
