"""The label sources of the study. Each `plan_*` function returns sources with their numbers of labels."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hyperdn_lib.data import datasets
from hyperdn_lib.denoisers import PAPER_SOLVERS, get_denoiser
from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.denoisers.diffpir import DiffPIR
from hyperdn_lib.denoisers.search_space import Hyperparameter
from hyperdn_lib.denoisers.tv.variational import VariationalDenoiser
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.noise.models import get_noise
from hyperdn_lib.search.labels import Source
from hyperdn_lib.study.profiles import Profile

LabelCounts = dict[Source, int]

TABLE_4 = [  # the (denoiser, noise) configurations of the paper's twelve small sources, in its order
    ("huber-tv", "bw-impulse+gaussian"),
    ("huber-tgv", "bw-impulse"),
    ("huber-tv", "bw-impulse"),
    ("huber-tgv", "gaussian"),
    ("l2-tgv", "gaussian"),
    ("l2-tv", "gaussian"),
    ("huber-tv", "gaussian"),
    ("nll-tgv", "poisson-gaussian"),
    ("nll-tv", "poisson-gaussian"),
    ("nll-tv", "poisson"),
    ("huber-tgv", "rgb-impulse+gaussian"),
    ("huber-tgv", "rgb-impulse"),
]
LARGE_SOURCE_INDEX = 6  # the position of the one large source in the paper's Table 4
IMPULSE_NOISES = ("bw-impulse", "rgb-impulse")

# With impulse noise, PSNR has discontinuities along δ/λ that the default grid misses, and hardly depends on a small λ.
# These denoisers therefore have a fine grid for δ/λ and two grid points for λ.
TWO_POINT_LAM = Hyperparameter("lam", (0.0003, 0.35))
FINE_DELTA = Hyperparameter(
    "delta", (0.95, *np.geomspace(1.25, 2.3, 19).tolist(), 3.6), role="delta", relative_to="lam"
)
FINE_HUBER_TV = VariationalDenoiser("huber", "tv", TWO_POINT_LAM, FINE_DELTA)
UNIFORM_HUBER_TV = VariationalDenoiser(
    "huber", "tv", TWO_POINT_LAM, replace(FINE_DELTA, grid=tuple(np.geomspace(0.95, 3.6, 25).tolist()))
)
FINE_HUBER_TGV = VariationalDenoiser(
    "huber", "tgv", TWO_POINT_LAM, Hyperparameter("gamma", (1, 2), "linear", "gamma"), FINE_DELTA
)


def make_admm_with_grid(ratio_grid: tuple[float, ...], lam_grid: tuple[float, ...]) -> Denoiser:
    """Return the paper's Huber-TV solver with other grids for δ/λ and λ, and no tie-break penalty."""
    admm = get_denoiser("huber-tv-admm")
    return Denoiser(
        admm.function,
        Hyperparameter("delta", ratio_grid, role="delta", relative_to="lam"),
        Hyperparameter("lam", lam_grid),
        name=admm.name,
        terms=(admm.data_term, admm.prior),
        settings=admm.settings,
    )


# Oracles of whole photographs are expensive. This smaller grid covers the optima of the training labels, and the
# search continues beyond it.
SMALL_GRID_DENOISERS = {("huber-tv-admm", "bw-impulse"): make_admm_with_grid((0.9, 1.35, 1.9, 3), (0.01, 0.03, 0.09))}


def make_small_source(config: Profile, denoiser: str | Denoiser, noise: str | Noise) -> Source:
    """Return a source on the crops that the paper's twelve small sources share."""
    return Source(denoiser, noise, config.pool, config.size, (config.smallest_scale, 1))


def make_large_source(config: Profile, denoiser: str, noise: str) -> Source:
    """Return a source on the crops of the paper's one large source."""
    return Source(denoiser, noise, config.large_pool, config.large_size, (config.smallest_scale, 1))


def make_medium_source(config: Profile, denoiser: str, noise: str, wide: bool = False) -> Source:
    """Return a source on crops larger than the small ones. `wide` adds grey, clipped and enlarged crops."""
    size = config.size * (4 if wide else 5) // 3
    return Source(denoiser, noise, config.large_pool, size, (config.smallest_scale, 2.5 if wide else 1), wide)


def make_fine_source(config: Profile, denoiser: Denoiser, noise: str, size_thirds: int, wide: bool = False) -> Source:
    """Return a source with a low-precision optimum, on crops whose side is `size_thirds` / 3 of the small ones'."""
    size = config.size * size_thirds // 3
    return Source(denoiser, noise, config.large_pool, size, (0.5, 2.5 if wide else 1), wide, tol=2e-3, precision=0.03)


def make_diffpir(config: Profile, **options: Any) -> DiffPIR:
    """Return DiffPIR with the profile's prior, which may be a path relative to HYPERDN_DATA."""
    prior_path = Path(os.environ.get("HYPERDN_DATA", ""), config.prior).expanduser()
    return DiffPIR(prior_path if prior_path.exists() else config.prior, name="diffpir", **options)


def plan_converged_sources(config: Profile) -> LabelCounts:
    """The 13 sources of the paper's Table 4, in its order, on solvers that run to convergence."""
    counts = [(make_small_source(config, denoiser, noise), config.labels) for denoiser, noise in TABLE_4]
    counts.insert(LARGE_SOURCE_INDEX, (make_large_source(config, "l2-tv", "gaussian"), config.large_labels))
    return dict(counts)


def plan_paper_sources(config: Profile) -> LabelCounts:
    """The 13 sources of the paper's Table 4, on the paper's own solvers."""
    counts = [config.labels] * len(TABLE_4)
    counts.insert(LARGE_SOURCE_INDEX, min(config.large_crops, config.large_labels))
    return {
        replace(source, denoiser=PAPER_SOLVERS[str(source.denoiser)]): count
        for source, count in zip(plan_converged_sources(config), counts, strict=True)
    }


def plan_mixture_tests(config: Profile, denoiser: str, noise: str) -> LabelCounts:
    """Crops of the small size from test photographs."""
    return {replace(make_small_source(config, denoiser, noise), dataset=config.mixed_test_set): config.mixed_tests}


def plan_mixture_components(config: Profile, denoiser: str, mixture: str, count: int) -> LabelCounts:
    """One source for each single noise of `mixture`, on the same crops."""
    return {make_small_source(config, denoiser, noise): count for noise in get_noise(mixture).components}


def plan_noise_free(config: Profile, denoiser: str, count: int) -> LabelCounts:
    """The denoiser's error on clean crops, which is needed to compose a mixture's surface."""
    return {make_small_source(config, denoiser, "none"): count}


def plan_wide_range(config: Profile) -> LabelCounts:
    """ADMM's Gaussian labels, searched over a range that contains both local optima, with no tie-break penalty."""
    lam_grid = Hyperparameter.from_bounds("lam", 0.003, 0.35, "log", 6).grid
    denoiser = make_admm_with_grid((0.1, 0.3, 0.9, 1.65, 3.3, 20), lam_grid)
    return {make_small_source(config, denoiser, "gaussian"): config.variant_labels}


def plan_few_shot_pool(config: Profile, denoiser: str | Denoiser, count: int) -> LabelCounts:
    """The crops from which few-shot runs draw their labels."""
    scales = config.smallest_scale, 1
    return {Source(denoiser, "gaussian", config.large_pool, config.shot_size, scales, precision=0.01): count}


def plan_few_shot_tests(config: Profile, denoiser: str | Denoiser) -> LabelCounts:
    """The test crops of few-shot runs."""
    scales = config.smallest_scale, 1
    return {Source(denoiser, "gaussian", config.shot_test_set, config.shot_size, scales): config.shot_tests}


def plan_adaptation_tests(config: Profile, denoiser: str | Denoiser) -> LabelCounts:
    """The test crops of `hd.adapt`: those of few-shot runs, in the number `adapted_tests`."""
    return dict.fromkeys(plan_few_shot_tests(config, denoiser), config.adapted_tests)


def plan_tuning_tests(config: Profile, denoiser: str, noise: str = "gaussian", grey_crops: bool = False) -> LabelCounts:
    """The test images of `hd.tune`. `grey_crops` selects the small grey crops that DeQuIP can afford."""
    size, scales = (config.dequip_size, (config.smallest_scale, 1)) if grey_crops else (config.test_size, (1, 1))
    return {Source(denoiser, noise, config.tuning_test_set, size, scales, grey=grey_crops): config.tuning_images}


def divide_extra_labels(config: Profile, divisors: dict[Source, int]) -> LabelCounts:
    """Give each source `config.extra_labels` // its divisor labels, and at least one."""
    return {source: max(config.extra_labels // divisor, 1) for source, divisor in divisors.items()}


def plan_converged_extra(config: Profile) -> LabelCounts:
    """Additional inexpensive labels for `hyperdn+` on the converged solvers."""
    return divide_extra_labels(
        config,
        {
            make_medium_source(config, "l2-tv", "gaussian"): 1,
            make_medium_source(config, "l2-tv", "gaussian", wide=True): 1,
            make_medium_source(config, "l2-tgv", "gaussian"): 12,
            make_fine_source(config, FINE_HUBER_TV, "bw-impulse", 6): 5,
            make_medium_source(config, "huber-tv", "rgb-impulse", wide=True): 8,
            make_medium_source(config, "nll-tv", "poisson-gaussian", wide=True): 6,
            make_medium_source(config, "nll-tv", "poisson", wide=True): 6,
        },
    )


def plan_paper_extra(config: Profile) -> LabelCounts:
    """Additional labels for `hyperdn+` on the paper's solvers."""
    return divide_extra_labels(
        config,
        {
            make_medium_source(config, "l2-tv-bregman", "gaussian"): 3,
            make_medium_source(config, "l2-tv-bregman", "gaussian", wide=True): 4,
            make_medium_source(config, "l2-tgv-120", "gaussian"): 16,
            make_medium_source(config, "huber-tv-admm", "bw-impulse"): 16,
        },
    )


def plan_gaussian_specialist(config: Profile) -> LabelCounts:
    """The training labels of the `hyperdn+` specialist for the L2 denoisers."""
    general = plan_converged_sources(config) | plan_converged_extra(config)
    divisors = {
        make_medium_source(config, "l2-tgv", "gaussian"): 2,
        make_medium_source(config, "l2-tgv", "gaussian", wide=True): 8,
    }
    shared = {source: count for source, count in general.items() if source.denoiser in ("l2-tv", "l2-tgv")}
    return shared | divide_extra_labels(config, divisors)


def plan_impulse_specialist(config: Profile) -> LabelCounts:
    """The training labels of the `hyperdn+` specialist for pure impulse noise."""
    divisors = {make_fine_source(config, FINE_HUBER_TV, "bw-impulse", 6): 1}
    for noise in IMPULSE_NOISES:
        divisors |= {
            make_fine_source(config, UNIFORM_HUBER_TV, noise, 5, wide=True): 6,
            make_fine_source(config, FINE_HUBER_TGV, noise, 4): 8,
        }
    shared = {
        source: n for source, n in plan_converged_sources(config).items() if source.resolved_noise.is_pure_impulse
    }
    return shared | divide_extra_labels(config, divisors)


def plan_test_images(config: Profile, denoiser: str, noise: str, dataset: str) -> LabelCounts:
    """The test images of `dataset`, with oracles that are accurate to 0.001 dB."""
    tol = 8e-4 if "gamma" in get_denoiser(denoiser).space.names else 3e-4  # TGV ends further inside its tolerance
    solver = SMALL_GRID_DENOISERS.get((denoiser, noise), denoiser)
    return {Source(solver, noise, dataset, config.test_size, tol=tol, precision=0.0007): config.test_images}


def plan_transfer_tests(config: Profile, denoiser: str, noise: str, dataset: str) -> LabelCounts:
    """The test images of Tables 3 and 9: `plan_test_images`, at `transfer_test_size` if that is set."""
    size = config.test_size if config.transfer_test_size is None else config.transfer_test_size
    return plan_test_images(config.model_copy(update={"test_size": size}), denoiser, noise, dataset)


def plan_test_crops(config: Profile, denoiser: str, noise: str, size: int | None = None) -> LabelCounts:
    """One crop of each image of the main test set."""
    source = Source(denoiser, noise, config.main_test_set, size or config.test_crop_size, tol=9e-4, precision=0.005)
    return {source: min(config.test_images, len(datasets.index_dataset(config.main_test_set)))}


def plan_8bit_test_crops(config: Profile, denoiser: str, noise: str) -> LabelCounts:
    """`plan_test_crops`, clipped and rounded to 8 bits. Pure impulse noise needs no rounding."""
    ((source, count),) = plan_test_crops(config, denoiser, noise).items()
    if not source.resolved_noise.is_pure_impulse:
        source = replace(source, eight_bit=True, tol=1.5e-3, precision=0.01)
    return {source: min(count, config.blind_images)}
