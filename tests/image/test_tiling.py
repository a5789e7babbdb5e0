import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter

from hyperdn_lib.image.tiling import iterate_tiles


@given(
    shape=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    tile_size=st.integers(16, 40),
    margin=st.integers(0, 7),
    multiple=st.sampled_from([1, 8]),
    balanced=st.booleans(),
)
def test_tiled_filter_matches_whole_image_filter(shape, tile_size, margin, multiple, balanced):
    image, actual = np.random.default_rng(0).random(shape), np.zeros(shape)
    for tile in iterate_tiles(shape, tile_size, margin, multiple, balanced=balanced):
        actual[tile.target] += uniform_filter(image[tile.source], 2 * margin + 1)[tile.inner]
        assert all(indices.start % multiple == 0 for indices in tile.target)
    np.testing.assert_allclose(actual, uniform_filter(image, 2 * margin + 1))
