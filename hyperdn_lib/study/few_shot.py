"""Few-shot experiments, on nested subsets of a pool of labels."""

import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from functools import partial

import pandas as pd

from hyperdn_lib.api import adapt
from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.image.metrics import Metric
from hyperdn_lib.inference.adapter import Adapter
from hyperdn_lib.inference.predictor import Predictor, load_pretrained
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.training import TrainingConfig
from hyperdn_lib.search.labels import LabelSet
from hyperdn_lib.study.evaluation import (
    CELL_COLUMNS,
    ParameterSelector,
    evaluate_selectors,
    make_selectors,
    summarise_scores,
)
from hyperdn_lib.study.sources import plan_few_shot_pool
from hyperdn_lib.study.study import Study
from hyperdn_lib.study.training_jobs import TrainingJob, build_seeded_network
from hyperdn_lib.utils.rng import make_rng


def sample_subsets(pool: LabelSet, count: int, seed_count: int) -> list[LabelSet]:
    """Return `count` random labels for each seed. For one seed, a smaller subset is a prefix of a larger one."""
    return [pool[make_rng("shots", seed).permutation(len(pool))[:count]] for seed in range(seed_count)]


def train_on_subsets(
    study: Study, build_network: Callable[[int], Network], subsets: Sequence[LabelSet], config: TrainingConfig
) -> list[Predictor]:
    """Train `build_network(seed)` on `subsets[seed]`, for each seed."""
    return study.run_training_jobs(
        [
            TrainingJob(build_seeded_network(partial(build_network, seed), seed), [subset], config, seed)
            for seed, subset in enumerate(subsets)
        ]
    )


def adapt_to_subset(
    study: Study,
    denoiser: str | Denoiser,
    subset: LabelSet,
    use_clean: bool = True,
    metric: str | Metric = "psnr",
    synthetic_count: int | None = None,
) -> Predictor:
    """Run `hd.adapt` on the images of `subset`, ignoring its labels. `synthetic_count` overrides `made_up`."""
    pairs, base = [subset.make_sample(index) for index in range(len(subset))], Predictor(load_pretrained().models)
    noisy, clean = [sample.image for _, sample in pairs], [x for x, _ in pairs] if use_clean else None
    widen = study.config.made_up if synthetic_count is None else synthetic_count

    def fit_adapters() -> dict[str, dict]:
        # Silence the warning about a flat crop's optimum at a bound, and each run's leave-one-out report.
        with warnings.catch_warnings(action="ignore", category=UserWarning), redirect_stderr(io.StringIO()):
            predictor = adapt(denoiser, noisy, clean, metric=metric, widen=widen, predictor=base)
        return {key: adapter.to_dict() for key, adapter in predictor.adapters.items()}

    return Predictor(base.models, {key: Adapter.from_dict(d) for key, d in study.get_or_compute(fit_adapters).items()})


def make_adapted_selectors(
    study: Study, denoiser: str | Denoiser, count: int, use_clean: bool = True
) -> list[ParameterSelector]:
    """Return one selector for each seed, from `hd.adapt` on `count` random crops of the few-shot pool."""
    # Only the pool's images are used, so it is labelled with the cheapest denoiser.
    (pool,) = study.get_labels(plan_few_shot_pool(study.config, "l2-tv", max(study.config.shot_labels, count)))
    subsets = sample_subsets(pool, count, study.config.seeds)
    predictors = [adapt_to_subset(study, denoiser, subset, use_clean) for subset in subsets]
    return make_selectors(f"{count} {'pairs' if use_clean else 'noisy images'}", predictors)


def evaluate_by_label_count(
    study: Study, tests: LabelSet, selectors_by_count: dict[int, list[ParameterSelector]], use_curves: bool = False
) -> pd.DataFrame:
    """Return `evaluate_selectors` for each number of labels, with that number in the column `labels`."""
    return pd.concat(
        evaluate_selectors(study, tests, selectors, use_curves).assign(labels=count)
        for count, selectors in selectors_by_count.items()
    )


def summarise_by_label_count(scores: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each method, cell and number of labels, beside the paper's Table 5."""
    return summarise_scores(scores, "5", [*CELL_COLUMNS, "labels"])
