import numpy as np

from hyperdn_lib.utils.memo import memoise_in_block, reuse_results


def test_result_is_reused_only_in_the_block_and_for_equal_arguments():
    scale_image, image = memoise_in_block(np.multiply), np.arange(6.0).reshape(2, 3)
    with reuse_results():
        first = scale_image(image, 2)
        assert scale_image(image.copy(), 2) is first
        for other, factor in ((image, 3), (image + 1, 2), (image.reshape(3, 2), 2), (image.view(np.int64), 2)):
            assert np.array_equal(scale_image(other, factor), other * factor)
        with reuse_results(False):
            assert scale_image(image, 2) is not first
    assert scale_image(image, 2) is not first
