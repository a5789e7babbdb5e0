"""The built-in denoisers. Their solvers import numba or torch, which is slow, only when they are first called."""

from dataclasses import replace
from typing import Any

import numpy as np

from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.denoisers.diffpir import DiffPIR
from hyperdn_lib.denoisers.filters import gaussian_blur, nlm
from hyperdn_lib.denoisers.mapped_tv import MappedTVDenoiser
from hyperdn_lib.denoisers.search_space import Hyperparameter, Params, validate_number
from hyperdn_lib.denoisers.tv.colour import ColourDenoiser, DespeckleDenoiser, DespikeDenoiser
from hyperdn_lib.denoisers.tv.variational import VariationalDenoiser
from hyperdn_lib.image.axes import get_channel_groups, unstack_params
from hyperdn_lib.image.conversion import Array, to_finite_float
from hyperdn_lib.image.validity import fill_missing


def _solve_l2_tv_bregman(y: Array, lam: float) -> Array:
    from hyperdn_lib.denoisers.tv.bregman import solve_l2_tv_bregman

    return solve_l2_tv_bregman(y, lam)


def _solve_huber_tv_admm(y: Array, **params: Any) -> Array:
    from hyperdn_lib.denoisers.tv.admm import solve_huber_tv_admm

    return solve_huber_tv_admm(y, **params)


def _solve_tgv_120(y: Array, **params: Any) -> Array:
    from hyperdn_lib.denoisers.tv.fixed_iterations import solve_tgv_120

    return solve_tgv_120(y, **params)


def _solve_dequip(y: Any, **params: Any) -> Any:
    from hyperdn_lib.denoisers.dequip import solve_dequip

    return solve_dequip(y, **params)


# Ranges for the converged solvers.
LAM = Hyperparameter.from_bounds("lam", 0.001, 0.64, points=11)
NLL_LAM = Hyperparameter.from_bounds("lam", 0.25, 160, points=11)
GAMMA = Hyperparameter("gamma", (1, 1.4, 2), "linear", "gamma")
CHROMA = Hyperparameter("chroma", (0.6, 1.5, 3.5, 8), role="chroma", relative_to="lam")
# Huber models are searched in (δ/λ, λ), where the ridges of PSNR are parallel to the axes: on Gaussian noise it is
# constant in δ/λ above 2 + √2, and on impulse noise it is constant in λ near 0. The grid is densest at the optima
# of the mixtures.
DELTA = Hyperparameter("delta", (0.95, 1.27, 1.45, 1.65, 1.95, 2.4, 3.6), role="delta", relative_to="lam")
HUBER_LAM = Hyperparameter("lam", (0.0003, 0.003, 0.009, 0.019, 0.038, 0.075, 0.15, 0.35))

# Ranges for the paper's solvers. These have no warm start, so their grids are coarse. On Gaussian noise, PSNR is
# nearly constant above some δ/λ, and the early stop creates a second peak at very small λ and δ. The lower bounds
# exclude most of that peak. The penalties break the remaining ties: toward the smallest δ/λ on the ridge and, for
# ADMM, toward the larger λ.
ADMM_DELTA = replace(DELTA, grid=(0.9, 1.3, 1.65, 2.2, 3.3, 7, 20), tie_break_penalty=0.05)
TGV_DELTA = replace(ADMM_DELTA, grid=(0.9, 1.3, 1.65, 2.2, 4))
COARSE_LAM = Hyperparameter("lam", (0.007, 0.014, 0.027, 0.052, 0.11, 0.35))
ADMM_LAM = replace(COARSE_LAM, tie_break_penalty=-0.2)
COARSE_GAMMA = replace(GAMMA, grid=(1, 2))
TGV_LAM, TGV_NLL_LAM = Hyperparameter.from_bounds("lam", 0.003, 0.5), Hyperparameter.from_bounds("lam", 0.5, 80)
REVISION_2 = {"revision": 2}  # label files record this, which invalidates labels from a solver's first revision

L2_TV = VariationalDenoiser("l2", "tv", LAM)
DESPECKLED_TV = DespeckleDenoiser("tv", LAM, CHROMA, name="despeckled-tv")
DESPIKED_TV = DespikeDenoiser("tv", LAM, CHROMA, name="despiked-tv")
MAPPED_TV = MappedTVDenoiser(despeckle=DESPECKLED_TV, despike=DESPIKED_TV)
DENOISERS = {
    denoiser.name: denoiser
    for denoiser in (
        L2_TV,
        VariationalDenoiser("l2", "tgv", LAM, GAMMA),
        VariationalDenoiser("huber", "tv", DELTA, HUBER_LAM),
        VariationalDenoiser("huber", "tgv", DELTA, HUBER_LAM, GAMMA),
        VariationalDenoiser("nll", "tv", NLL_LAM),
        VariationalDenoiser("nll", "tgv", NLL_LAM, GAMMA),
        ColourDenoiser("tv", LAM, CHROMA, name="colour-tv"),
        ColourDenoiser("tgv", LAM, CHROMA, GAMMA, name="colour-tgv"),
        DESPECKLED_TV,
        DESPIKED_TV,
        MAPPED_TV,
        Denoiser(
            _solve_l2_tv_bregman,
            Hyperparameter.from_bounds("lam", 0.002, 2, points=11),
            name="l2-tv-bregman",
            terms=("l2", "tv"),
        ),
        Denoiser(
            _solve_huber_tv_admm, ADMM_DELTA, ADMM_LAM, name="huber-tv-admm", terms=("huber", "tv"), settings=REVISION_2
        ),
        Denoiser(_solve_tgv_120, TGV_LAM, COARSE_GAMMA, name="l2-tgv-120", terms=("l2", "tgv")),
        Denoiser(
            _solve_tgv_120,
            TGV_DELTA,
            COARSE_LAM,
            COARSE_GAMMA,
            name="huber-tgv-120",
            terms=("huber", "tgv"),
            settings=REVISION_2,
        ),
        Denoiser(_solve_tgv_120, TGV_NLL_LAM, COARSE_GAMMA, name="nll-tgv-120", terms=("nll", "tgv"), needs_gain=True),
        DiffPIR(),
        Denoiser(gaussian_blur, name="gaussian-blur", differentiable=True, width=(0.2, 6)),
        Denoiser(nlm, name="nlm", h=(0.003, 0.8)),
        # DeQuIP's result depends mostly on T, and each call is expensive, so the other grids hold only their bounds.
        Denoiser(
            _solve_dequip,
            Hyperparameter("p", (0.01, 1)),
            Hyperparameter("F", (0.5, 30)),
            Hyperparameter("d", (10, 50), "linear"),
            Hyperparameter.from_bounds("T", 5, 250, points=5),
            name="dequip",
            differentiable=True,
        ),
    )
}
for _denoiser in DENOISERS.values():
    _denoiser.is_built_in = True
    _denoiser.is_thread_safe = _denoiser.prior.endswith(("tv", "tgv"))
    _denoiser.has_approximation = _denoiser.function in (_solve_huber_tv_admm, _solve_tgv_120)
# The solver that Appendix A of the paper specifies for each model. It specifies none for NLL-TV.
PAPER_SOLVERS = {
    "l2-tv": "l2-tv-bregman",
    "huber-tv": "huber-tv-admm",
    "nll-tv": "nll-tv",
    "l2-tgv": "l2-tgv-120",
    "huber-tgv": "huber-tgv-120",
    "nll-tgv": "nll-tgv-120",
}


def get_denoiser(denoiser: str | Denoiser) -> Denoiser:
    """Return the built-in denoiser with this name. A `Denoiser` is returned unchanged."""
    if isinstance(denoiser, Denoiser):
        return denoiser
    if callable(denoiser):
        raise TypeError("wrap the function first: hd.Denoiser(function, parameter=(low, high))")
    if denoiser not in DENOISERS:
        raise ValueError(f"unknown denoiser {denoiser!r}; choose from {', '.join(DENOISERS)}")
    return DENOISERS[denoiser]


def solve_frame(y: Array, denoiser: Any, params: Params) -> Array:
    """Denoise one H×W or H×W×C frame, with parameters in the frame's own intensity range.

    `denoiser` is a name, a `Denoiser` or "none". It and each value in `params` may also be a list, with one entry
    for each channel group. `params` may include `black`, `white`, `nodata` and `blend`, as in `hd.solve`.
    """
    if any(isinstance(value, list) for value in (denoiser, *params.values())):
        images = [y] if y.ndim == 2 else [y[..., channels] for channels in get_channel_groups(y.shape[2])]
        group_denoisers = [entry["denoiser"] for entry in unstack_params({"denoiser": denoiser}, len(images))]
        results = map(solve_frame, images, group_denoisers, unstack_params(params, len(images)), strict=True)
        return np.dstack(list(results)).reshape(y.shape)
    if denoiser == "none":
        return to_finite_float(y).copy()
    denoiser = get_denoiser(denoiser)
    params, intensity_range = denoiser.normalise_params(params)
    if "nodata" in params and "nodata" not in denoiser.space.names:
        nodata = params.pop("nodata")
        validate_number("nodata", nodata, positive=False)
        is_missing = to_finite_float(y) == nodata
        u = solve_frame(fill_missing(y, is_missing), denoiser, denoiser.denormalise_params(params, intensity_range))
        return np.where(is_missing, to_finite_float(y), u)
    blend = 1 if "blend" in denoiser.space.names else params.pop("blend", 1)
    validate_number("blend", blend)
    if denoiser.operator and blend != 1:
        raise ValueError(f"blend= mixes the result with y, which is not an estimate of the image for {denoiser.name}")
    u = denoiser(normalised := intensity_range.normalise(y), **params)
    return intensity_range.denormalise(u if blend == 1 else normalised + float(blend) * (u - normalised))
