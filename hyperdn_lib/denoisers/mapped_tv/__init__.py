"""`mapped-tv`: TV with a weight for each pixel, direction and colour component, which a network predicts.

Learnt parameter maps are due to Kofler et al. (SIAM J. Imaging Sciences, 2023).
"""

from typing import Any

import numpy as np

from hyperdn_lib.denoisers.base import BoundSolver, Denoiser
from hyperdn_lib.denoisers.search_space import Hyperparameter, Params, validate_number
from hyperdn_lib.denoisers.tv.colour import DespeckleDenoiser, has_colour_channels
from hyperdn_lib.image import axes, patches, regions
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.intensity import UNIT_RANGE, infer_intensity_range
from hyperdn_lib.image.validity import fill_invalid, find_constant_pixels, sample_valid_region
from hyperdn_lib.noise.estimation import estimate_coarse_noise, estimate_sigma

LEVEL_NAMES = "sigma", "grain", "blotches"  # parameter files store these names
MIN_NOISE_LEVEL = 5e-4


def estimate_noise_levels(y: Array) -> Params:
    """Estimate a grey or RGB image's white noise, and its noise at a four-pixel scale in luminance and in colour."""
    sample = collapse_equal_channels(
        np.atleast_3d(
            y
            if regions.is_thin(y)
            else patches.stack_vertically(patches.extract_blocks(regions.extract_noisy_region(y)))
        )
    )
    luminance = sample.sum(axis=2) / sample.shape[2] ** 0.5
    levels = estimate_sigma(sample), estimate_coarse_noise(luminance), estimate_coarse_noise(sample)
    return {name: max(level, MIN_NOISE_LEVEL) for name, level in zip(LEVEL_NAMES, levels, strict=True)}


def collapse_equal_channels(image: Array) -> Array:
    """Return only the first channel of an H×W×C image if all are equal. Every 64th row is compared first, for speed."""
    is_grey = all((rows[..., 1:] == rows[..., :1]).all() for rows in (image[::64], image))
    return image[..., :1] if is_grey else image


class MappedTVDenoiser(Denoiser):
    """A denoiser whose parameter `lam` multiplies every predicted weight. The network was trained for `lam` = 1.

    A call may also pass the levels in `LEVEL_NAMES`, which are otherwise estimated. With `impulses=True`, a second
    network first replaces impulses. With `despeckle=` or `despike=`, the denoiser of that name in `repairs` does so,
    with the given value as its λ. `restore` is the fraction of the smoothing that is undone afterwards.
    Constant borders and stripes are neither read nor changed.
    """

    has_chroma_weight = has_weight_maps = True

    def __init__(self, **repairs: DespeckleDenoiser) -> None:
        lam = Hyperparameter.from_bounds("lam", 0.25, 4, points=5)
        super().__init__(self.__call__, lam, name="mapped-tv", terms=("l2", "mapped-tv"))
        self.repairs = repairs

    def get_intensity_exponents(self) -> dict[str, int]:
        return dict.fromkeys((*LEVEL_NAMES, *self.repairs, "tol"), 1)

    def remove_impulses(self, image: Array, params: Params) -> Array:
        """Return a grey or RGB H×W×C `image` on 0–1 after each method of impulse removal that `params` selects."""
        from hyperdn_lib.denoisers.mapped_tv.tiled_solve import remove_impulses_tiled

        for name in sorted(self.repairs.keys() & params):
            image = image.copy()
            self.repairs[name].preprocess(image, {"lam": params[name]})
        return remove_impulses_tiled(image) if params.get("impulses") else image

    def bind(self, y: Array, **observed: float) -> BoundSolver:
        return lambda params, tol: self(y, **params)

    def __call__(
        self,
        y: Array,
        tol: float = 1e-3,
        weights: Array | None = None,
        impulses: bool = False,
        restore: float = 0,
        **params: Any,
    ) -> Array:
        """Denoise `y`. If `weights` is an H×W array, the luminance weights are added to it."""
        from hyperdn_lib.denoisers.mapped_tv import tiled_solve  # torch and numba are slow to import

        options = {name: params.pop(name) for name in (*LEVEL_NAMES, *self.repairs) if name in params}
        self.validate_params(params)
        for name, value in (options | {"tol": tol}).items():
            validate_number(name, value)
        if impulses not in (True, False):
            raise ValueError(f"impulses must be True or False; got {impulses!r}")
        validate_number("restore", restore, positive=False)
        pixels = np.atleast_3d(y)
        u = np.zeros(pixels.shape, np.float32)
        for channels in axes.get_channel_groups(pixels.shape[2], has_colour_channels(pixels)):
            image, image_range = collapse_equal_channels(pixels[..., channels]), UNIT_RANGE
            if options.keys().isdisjoint(LEVEL_NAMES):  # the networks were trained on the 0–1 scale
                image_range = infer_intensity_range(sample_valid_region(image, find_constant_pixels(image)))
                image = image_range.normalise(image)
            image = self.remove_impulses(image, options | {"impulses": impulses})
            is_constant, levels = find_constant_pixels(image), options
            if not options.keys() >= set(LEVEL_NAMES):
                levels = estimate_noise_levels(sample_valid_region(image, is_constant)) | options
            level_values = [max(float(levels[name]), 1e-6) for name in LEVEL_NAMES]
            strength, out = min(float(params["lam"]), 1e4), u[..., channels]
            if restore != 1:
                tiled_solve.solve_tiled(fill_invalid(image, is_constant), strength, level_values, tol, out, weights)
            if restore:
                out[:] = (1 - restore) * out + restore * image
            out[is_constant] = image[is_constant]
            if weights is not None:
                weights[is_constant] = 0
            if image_range != UNIT_RANGE:
                out[:] = image_range.denormalise(out)
        if weights is not None:
            weights *= 1 - restore
        return u.reshape(y.shape)
