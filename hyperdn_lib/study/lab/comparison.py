"""`compare_variants`, the lab's one entry point."""

from collections.abc import Mapping
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import effective_n_jobs
from matplotlib.figure import Figure

from hyperdn_lib.data.datasets import DataError
from hyperdn_lib.denoisers.search_space import validate_number
from hyperdn_lib.search import labelling
from hyperdn_lib.study import display
from hyperdn_lib.study.lab.plot import plot_differences
from hyperdn_lib.study.lab.runs import Cost, run_seed, run_trial, select_training_sets
from hyperdn_lib.study.lab.summary import BASELINE, describe_required_seeds, format_duration, tabulate_comparison
from hyperdn_lib.study.lab.task import MIXTURE, SINGLE_NOISES, Task, load_task
from hyperdn_lib.study.lab.variants import Settings
from hyperdn_lib.study.results import write_csv
from hyperdn_lib.study.study import Study
from hyperdn_lib.utils.cache import CacheTask
from hyperdn_lib.utils.cache_keys import compute_cache_key

CACHE_KIND = "lab seeds"
DEFAULT_EFFECTS_DB = {SINGLE_NOISES: 0.01, MIXTURE: 0.1}


class Comparison(NamedTuple):
    """The result of `compare_variants`."""

    table: pd.DataFrame
    figure: Figure
    findings: list[str]  # for each row except the baseline's, what its interval shows
    gaps: dict[str, dict[str, np.ndarray]]  # variant → test set → gaps in dB, as seeds × crops

    def _ipython_display_(self) -> None:
        """Show nothing more as a cell's last expression: `compare_variants` has displayed the result."""


class PlannedVariant(NamedTuple):
    """One variant, checked by a trial run, with a cache task for each seed."""

    settings: Settings
    cost: Cost
    tasks: list[CacheTask]
    uncached_count: int
    label_count: int


def compare_variants(
    study: Study,
    variants: Mapping[str, Mapping[str, Any]],
    baseline: Mapping[str, Any] | None = None,
    *,
    seed_count: int = 10,
    effect_db: float | None = None,
    name: str | None = None,
    title: str = "Variants against the baseline",
    dry_run: bool = False,
) -> Comparison | None:
    """Train the baseline and each variant on the same seeds, and display their paired differences.

    Parameters
    ----------
    study : Study
        Provides the cache, the number of worker processes and the output directory. Its profile changes no result.
    variants : dict
        For each variant's name, the fields of `Settings` in which it differs from the baseline.
    baseline : dict, optional
        The fields in which the baseline, and therefore every variant, differs from the default `Settings`.
    seed_count : int
        The number of training runs of each variant.
    effect_db : float, optional
        If an interval contains zero, the findings say how many seeds would detect a difference of this size. The
        default is 0.01 on the single noises and 0.1 on the mixture.
    name : str, optional
        Saves the table and the plot as `name`.csv and `name`.png.
    title : str
        The caption of the table and the plot.
    dry_run : bool
        Only check the variants, and report the data and the time that they need.

    Returns
    -------
    Comparison
        The table, the plot, the findings and every gap. With `dry_run`, None.
    """
    if not isinstance(seed_count, Integral) or seed_count < 2:
        raise ValueError(f"an interval needs seed_count of at least 2; got {seed_count!r}")
    if effect_db is not None:
        validate_number("effect_db", effect_db)
    task = load_task(study.committed_directory)
    plans = plan_variants(study, task, variants, baseline or {}, seed_count)
    worker_count = (
        1 if any(plan.cost.device == "cuda" for plan in plans.values()) else effective_n_jobs(study.config.jobs)
    )
    for note in describe_requirements(task, plans, worker_count):
        study.reuse_report.add_note(note)
    if dry_run:
        return None
    runs = run_plans(study, task, plans, worker_count)
    photos = {test_set: task.get_test_photos(test_set) for test_set in task.tests}
    gaps = {
        variant: {test_set: np.array([run["gaps"][test_set] for run in runs[variant]]) for test_set in photos}
        for variant in plans
    }
    table = tabulate_comparison(gaps, photos, {variant: plan.label_count for variant, plan in plans.items()})
    findings = []
    for row in table[table["variant"] != BASELINE].to_dict("records"):
        variant, test_set = row["variant"], row["test_set"]
        if row["ci_lower_db"] > 0 or row["ci_upper_db"] < 0:
            finding = f"Its gap is {'larger' if row['difference_db'] > 0 else 'smaller'} than the baseline's."
        else:
            seconds = np.median([[run["seconds"] for run in runs[each]] for each in (variant, BASELINE)], axis=1).sum()
            finding = "The interval contains zero. " + describe_required_seeds(
                gaps[variant][test_set] - gaps[BASELINE][test_set],
                photos[test_set],
                effect_db or DEFAULT_EFFECTS_DB[test_set],
                seconds / worker_count,
            )
        findings.append(f"`{variant}` on `{test_set}`: {finding}")
    size = f"{seed_count} seeds, {len(photos[SINGLE_NOISES]):,} single-noise and {len(photos[MIXTURE]):,} mixture crops"
    figure = plot_differences(table)
    if name:
        write_csv(table, study.get_output_path(f"{name}.csv"))
    study.show_table(table, None, title, size=size)
    study.show_figure(figure, name, title, size)
    display.show_list(findings)
    return Comparison(table, figure, findings, gaps)


def plan_variants(
    study: Study, task: Task, variants: Mapping[str, Mapping[str, Any]], baseline: Mapping[str, Any], seed_count: int
) -> dict[str, PlannedVariant]:
    """Check the baseline and every variant before any of them trains, and key each one's runs on its code."""
    if not isinstance(variants, Mapping) or not variants:
        raise ValueError(f'variants must be a dictionary such as {{"narrow": {{"width": 32}}}}; got {variants!r}')
    if BASELINE in variants:
        raise ValueError(f"the name {BASELINE!r} is reserved; to change the baseline, pass baseline={{...}}")
    plans = {}
    for variant, changes in {BASELINE: {}, **variants}.items():
        try:
            settings = Settings().apply_changes(baseline).apply_changes(changes)
            cost = run_trial(task, settings)
        except Exception as error:
            raise ValueError(f"variant {variant!r} cannot train: {type(error).__name__}: {error}") from error
        key = compute_cache_key(run_seed, settings, task.key)
        run = partial(run_seed, study.committed_directory, settings, cache=study.cache)
        tasks = [CacheTask(f"{key}/{seed}", partial(run, seed=seed)) for seed in range(seed_count)]
        uncached_count = sum(not study.cache.contains(CACHE_KIND, each.key) for each in tasks)
        label_count = sum(len(part.labels) for part in select_training_sets(task, settings))
        plans[variant] = PlannedVariant(settings, cost, tasks, uncached_count, label_count)
    return plans


def describe_requirements(task: Task, plans: Mapping[str, PlannedVariant], worker_count: int) -> list[str]:
    """Say which data and how much time the uncached runs need, and which variants are not zero-shot."""
    notes, seconds, mixture = [], 0.0, task.tests[MIXTURE][0].labels.source
    for variant, (settings, cost, _, uncached_count, _) in plans.items():
        sources = [part.labels.source for part in select_training_sets(task, settings)]
        if any(source.noise == mixture.noise for source in sources):
            notes.append(f"`{variant}` trains on the tested mixture, so its result there is not zero-shot.")
        if uncached_count and cost.image_count:
            notes.append(
                f"`{variant}` reads pixels: it regenerates {cost.image_count:,} noisy crops from the data sets "
                f"{sources[0].dataset} and {mixture.dataset}, which are downloaded if they are missing, caches "
                f"{cost.cache_bytes / 1e6:,.0f} MB, and takes about {format_duration(cost.seconds_per_seed)} a seed."
            )
        seconds += (
            uncached_count * cost.seconds_per_seed / worker_count + bool(uncached_count) * cost.preparation_seconds
        )
    if run_count := sum(plan.uncached_count for plan in plans.values()):
        processes = display.format_count([worker_count], "workers")
        notes.append(f"Estimated time for {run_count} training runs on {processes}: {format_duration(seconds)}.")
    return notes


def run_plans(
    study: Study, task: Task, plans: Mapping[str, PlannedVariant], worker_count: int
) -> dict[str, list[dict[str, Any]]]:
    """Return the result of `run_seed` for each variant and seed, from the cache where possible."""
    if any(plan.uncached_count and plan.cost.image_count for plan in plans.values()):
        # This downloads the photographs once, before the workers need them, and checks that they match the labels.
        for labels in (parts[0].labels for parts in task.tests.values()):
            if labelling.load(study.committed_directory / "labels" / f"{labels.name}.parquet", labels.source) is None:
                raise DataError(f"the photographs of {labels.source.dataset} differ from those of the committed labels")
    results = iter(
        study.cache.get_or_compute(
            CACHE_KIND,
            [each for plan in plans.values() for each in plan.tasks],
            code=(run_seed, [plan.settings for plan in plans.values()]),
            jobs=worker_count,
            description="training variants",
        )
    )
    runs = {variant: [next(results) for _ in plan.tasks] for variant, plan in plans.items()}
    for variant, plan in plans.items():
        study.record_usage("lab", plan.tasks[0].key.split("/")[0], sum(run["seconds"] for run in runs[variant]))
    return runs
