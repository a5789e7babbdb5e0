"""One run of the study: its parameters, and the labels, predictors and other results that it caches."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hyperdn_lib.data import datasets
from hyperdn_lib.inference.predictor import Predictor
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.training import TrainingConfig
from hyperdn_lib.search import labelling
from hyperdn_lib.search.labels import LabelSet, Source
from hyperdn_lib.study import paths, profiles
from hyperdn_lib.study.results import ResultStore
from hyperdn_lib.study.reuse import ReuseReport
from hyperdn_lib.study.sources import LabelCounts
from hyperdn_lib.study.training_jobs import (
    TRAINING_CODEC,
    TrainingJob,
    build_seeded_network,
    make_predictor,
    run_training_job,
)
from hyperdn_lib.utils.cache import Cache, CacheTask
from hyperdn_lib.utils.cache_keys import compute_cache_key
from hyperdn_lib.utils.files import write_atomically


class Study(ResultStore):
    """The context of one notebook's run.

    `profile` is a profile name or a parameter file, and `changes` overrides its values, except where a value is None.
    `config` holds the resulting parameters. Results are written to `out`, and slow computations are cached in it.
    """

    def __init__(
        self, profile: str = "quick", changes: dict[str, Any] | None = None, out: str | None = None, notebook: str = ""
    ) -> None:
        if isinstance(changes, dict):
            changes = {key: value for key, value in changes.items() if value is not None}
        self.config = profiles.load_profile(profile, changes)
        directory = Path(out or os.environ.get("HYPERDN_OUT") or profiles.get_default_output_directory(self.config))
        super().__init__(directory, paths.get_committed_directory(), notebook)
        self.cache, self.reuse_report = Cache(directory / "cache"), ReuseReport()
        self.ledger_directory = os.environ.get("HYPERDN_LEDGER")  # set by `hyperdn reproduce`
        if directory.resolve() == self.committed_directory.resolve() and not self.ledger_directory:
            self.output_directory = directory.resolve().with_name("laptop-live")  # only that command overwrites them

    def __cache_key__(self) -> Any:
        return self.config.model_dump()

    def get_labels(self, label_counts: LabelCounts, save: bool = False) -> list[LabelSet]:
        """Return each source's labels. `save` writes them to labels/, unless the saved file starts with them."""
        label_sets = []
        for source, count in label_counts.items():
            labels = self.load_committed_labels(source, count) if "labels" in self.config.committed else None
            if labels is None:
                if "labels" in self.config.committed:
                    self.reuse_report.add_note(
                        "Some labels are not loaded: no committed file has their settings and count."
                    )
                labels = labelling.label_source(source, count, self.cache, self.config.jobs, self.config.scheduler)
                path = self.output_directory / "labels" / f"{source.name}.parquet"
                if save and not file_starts_with(path, labels):
                    labelling.write_labels(labels.table, source, path, paths.get_git_commit())
            self.record_usage("labels", source.name, labels.table["seconds"].sum())
            label_sets.append(labels)
        return label_sets

    def load_committed_labels(self, source: Source, count: int) -> LabelSet | None:
        """Return `count` committed labels with the source's name and settings, whichever code made them; or None."""
        path = self.committed_directory / "labels" / f"{source.name}.parquet"
        labels = labelling.load(path, source) if path.exists() else None
        count = len(
            datasets.sample_crops(source.dataset, source.size, count, source.scales)
        )  # a test set can be smaller
        if labels is None or len(labels) < count:
            return None
        self.cache.hit_counts["committed labels"] += count
        return labels[:count]

    def load_committed_predictor(self, name: str) -> Predictor:
        """Return the committed checkpoint `name`. See `pretrained.load_unless_edited`, which also reports it."""
        return Predictor.load(self.committed_directory / "checkpoints" / f"{name}.safetensors")

    def train(
        self,
        build_network: Callable[[], Network],
        label_sets: Sequence[LabelSet],
        config: TrainingConfig,
        seed_count: int,
    ) -> list[Predictor]:
        """Return one predictor for each seed, each trained from a new network that `build_network` returns."""
        return self.run_training_jobs(
            [
                TrainingJob(build_seeded_network(build_network, seed), label_sets, config, seed)
                for seed in range(seed_count)
            ]
        )

    def run_training_jobs(self, jobs: Sequence[TrainingJob]) -> list[Predictor]:
        """Return each job's predictor, from the cache if the same code has run the same job before."""
        keys, commit = [compute_cache_key(run_training_job, job) for job in jobs], paths.get_git_commit()
        results = self.cache.get_or_compute(
            "predictors",
            [
                CacheTask(key, partial(run_training_job, job, self.cache, key, commit))
                for key, job in zip(keys, jobs, strict=True)
            ],
            TRAINING_CODEC,
            code=(run_training_job, jobs[:1]),
            # On a CPU, one process for each job is faster than several threads in one job.
            jobs=1 if any(job.network.preferred_device == "cuda" for job in jobs) else self.config.jobs,
            description="training",
        )
        for result in results:
            self.record_usage("training", result.notes["key"], sum(row["seconds"] for row in result.notes["history"]))
        return list(map(make_predictor, jobs, results, strict=True))

    def get_or_compute(self, function: Callable[[], Any]) -> Any:
        """Return `function()`, which must be serialisable as JSON. It runs once for the same code and data."""
        task = CacheTask(compute_cache_key(function), partial(call_and_time, function))
        ((result, core_seconds),) = self.cache.get_or_compute("results", [task])
        self.record_usage("result", task.key, core_seconds)
        return result

    def record_usage(self, kind: str, key: str, core_seconds: float) -> None:
        """Update the cell's reuse line, and record the original cost of a cached result for the manifest."""
        self.reuse_report.update(self.cache.hit_counts)
        if self.ledger_directory:
            with write_atomically(Path(self.ledger_directory, f"{kind}-{key}")) as temporary_path:
                temporary_path.write_text(str(core_seconds))

    def assert_if_quick(self, conclusion: object) -> None:
        """Assert `conclusion` under the unchanged `quick` profile. With other parameters, any outcome is a result."""
        if self.config.profile == "quick" and self.config.is_unchanged():
            assert conclusion, "this conclusion is expected to hold under the unchanged `quick` profile"


def call_and_time(function: Callable[[], Any]) -> tuple[Any, float]:
    """Return `function()` and its CPU time in seconds."""
    start = time.process_time()
    return function(), time.process_time() - start


def file_starts_with(path: Path, labels: LabelSet) -> bool:
    """Return whether the label file at `path` exists and its first rows equal `labels`."""
    saved = labelling.load(path, labels.source) if path.exists() else None
    return saved is not None and compute_cache_key(saved[: len(labels)]) == compute_cache_key(labels)
