"""Scoring parameter selectors against the oracle."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from hyperdn_lib.data.datasets import get_short_name
from hyperdn_lib.denoisers.base import Denoiser, Params
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.metrics import psnr, resolve_metric
from hyperdn_lib.inference.predictor import Predictor
from hyperdn_lib.noise.base import Noise, NoisySample
from hyperdn_lib.noise.models import NOISES
from hyperdn_lib.search.grid import make_spline_basis
from hyperdn_lib.search.labels import LabelSet, Source, get_observed_levels
from hyperdn_lib.search.tuning import TuneResult
from hyperdn_lib.study import paper
from hyperdn_lib.study.study import Study
from hyperdn_lib.study.verification.records import make_records
from hyperdn_lib.utils.cache import CacheTask
from hyperdn_lib.utils.cache_keys import compute_cache_key, hash_settings

CELL_COLUMNS = ["dataset", "denoiser", "noise"]  # together they identify one cell of a results table
SCORE_COLUMNS = {*CELL_COLUMNS, "method", "seed", "labels", "image", "photo", "oracle", "psnr", "gap_db", "metric"}
SCORE_COLUMNS |= {"noise_id", "score", "calls", "pixels", "seconds"}


@dataclass(frozen=True)
class EvaluationSample(NoisySample):
    """A noisy test image. Noise2Noise also draws a second noisy image of the same scene."""

    draw_second_image: Callable[[], Array]


@dataclass(frozen=True)
class ParameterSelector:
    """A named method that selects a denoiser's parameters.

    `select(sample, source)` returns the parameters, or a `TuneResult`, whose own image is then scored.
    If `device` is "cuda", `select` runs in the main process only.
    """

    name: str
    select: Callable[[EvaluationSample, Source], Any]
    seed: int = 0
    device: str = "cpu"


def make_evaluation_sample(tests: LabelSet, index: int) -> tuple[Array, EvaluationSample]:
    """Return the clean image and the noisy sample of one test label."""
    x, noisy = tests.make_sample(index)
    return x, EvaluationSample(noisy.image, noisy.levels, lambda: tests.make_sample(index, draw=1)[1].image)


def predict_params(
    predictor: Predictor, sample: NoisySample, source: Source, noise: str | Noise | None = None
) -> Params:
    """Return the predictor's parameters, given the noise name `noise` or else the source's true one."""
    observed: dict[str, Any] = get_observed_levels(source.resolved_denoiser, sample)
    if not source.resolved_noise.is_built_in:  # the image is on 0–1, even if faint noise makes it look otherwise
        return predictor.predict_normalised(sample.image, source.resolved_denoiser, noise or source.noise, **observed)
    return predictor.predict(sample.image, source.resolved_denoiser, noise or source.noise, **observed)


def make_selectors(
    name: str, predictors: Sequence[Predictor], noise: str | Noise | None = None
) -> list[ParameterSelector]:
    """Return one selector for each predictor, with its index as the seed. `noise` overrides the true noise name."""
    return [
        ParameterSelector(name, partial(predict_params, predictor, noise=noise), seed, predictor.network.device.type)
        for seed, predictor in enumerate(predictors)
    ]


def check_zero_shot(predictors: list[Predictor]) -> list[Predictor]:
    """Return `predictors`; raise ValueError if one was trained or validated on oracle labels of a mixture."""
    for name in (name for predictor in predictors for name in predictor.notes["labels"]):
        if any(f"_{noise}_" in name for noise in NOISES.values() if noise.is_mixture) and not name.endswith(
            "_composed"
        ):
            raise ValueError(f"the predictor is not zero-shot: it was trained on the mixture labels {name}")
    return predictors


def denoise_sample(sample: NoisySample, source: Source, params: Params) -> Any:
    """Return the denoised image, solved to the same tolerance as the source's oracle."""
    denoiser = source.resolved_denoiser
    return denoiser.solve_to_tolerance(sample.image, get_observed_levels(denoiser, sample) | params, source.tol)


def interpolate_psnr(label: LabelSet, params: Params) -> float | None:
    """Return the PSNR from the spline through a one-parameter label's curve, or None outside its grid."""
    space = label.source.resolved_denoiser.space
    (axis,), (coordinate,) = space.axes, space.encode_params(params)
    is_on_grid = axis[0] - 1e-9 <= coordinate <= axis[-1] + 1e-9
    return float(make_spline_basis(axis)(coordinate) @ label.surfaces[0]) if is_on_grid else None


def run_selector(selector: ParameterSelector, x: Array, sample: EvaluationSample, source: Source) -> dict[str, Any]:
    """Return the selected "params". For a `TuneResult`, also return the "psnr" of its image and its "calls"."""
    with warnings.catch_warnings():  # the score measures the loss that this warning only predicts
        warnings.filterwarnings("ignore", "the image is far outside")
        selection = selector.select(sample, source)
    if isinstance(selection, TuneResult):
        return {"psnr": psnr(selection.image, x), "calls": selection.calls, "params": selection.params}
    return {"params": selection}


def score_image(label: LabelSet, select: Callable[..., dict[str, Any]], use_curves: bool) -> dict[str, Any]:
    """Score `select`, a bound `run_selector`, on the single test image of `label`."""
    (x, sample), start = make_evaluation_sample(label, 0), time.process_time()
    score = select(x, sample, label.source)
    if "psnr" not in score and use_curves and (interpolated := interpolate_psnr(label, score["params"])):
        score["psnr"] = interpolated
    if "psnr" not in score:
        u, metric_function = denoise_sample(sample, label.source, score["params"]), resolve_metric(label.source.metric)
        score |= {"psnr": psnr(u, x)} | ({"score": metric_function(u, x)} if metric_function else {})
    return score | {"pixels": x.shape[0] * x.shape[1], "seconds": time.process_time() - start}


def make_scoring_task(
    study: Study, label: LabelSet, selector: ParameterSelector, key: str, use_curves: bool
) -> CacheTask:
    """Return the task that scores one selector on one image. A GPU selector runs now, so that workers only solve."""
    select = partial(run_selector, selector)
    if selector.device == "cpu":
        return CacheTask(key, partial(score_image, label, select, use_curves))
    task = CacheTask(key, lambda: select(*make_evaluation_sample(label, 0), label.source))
    (selection,) = study.cache.get_or_compute("selections", [task])
    return CacheTask(key, partial(score_image, label, lambda *arguments: selection, use_curves))


def get_param_column(name: str) -> str:
    """Return the column of a score table that holds the parameter `name`, avoiding the table's own columns."""
    return f"param_{name}" if name in SCORE_COLUMNS or name.startswith("best_") else name


def describe_image(tests: LabelSet, index: int) -> dict[str, Any]:
    """Return the columns of a score table that depend only on the test image and its oracle."""
    source, noise, label = tests.source, tests.source.resolved_noise, tests.rows[index]
    row = {
        "dataset": get_short_name(source.dataset),
        "denoiser": source.resolved_denoiser.name,
        "noise": noise.label,
        **({} if noise.is_built_in else {"noise_id": source.noise_id}),
        "image": index,
        "photo": label["photo"],
        "oracle": label["psnr"],
    } | {f"best_{get_param_column(name)}": label[f"best_{name}"] for name in source.resolved_denoiser.space.names}
    if "metric" in label:
        row |= {"metric": label["metric"], "best_score": label["score"], "score": label["score"]}
    return row


def evaluate_selectors(
    study: Study, tests: LabelSet, selectors: Sequence[ParameterSelector], use_curves: bool = False
) -> pd.DataFrame:
    """Return one row for each selector and test image, and one for each image's oracle.

    Every PSNR comes from running the denoiser, unless `use_curves` allows interpolating it from the test labels.
    """
    source, tasks = tests.source, []
    selector_keys = [compute_cache_key(selector.select, use_curves) for selector in selectors]
    directory = f"{source.name}-{compute_cache_key(score_image, run_selector, source, LabelSet)}"
    for label in (tests[[index]] for index in range(len(tests))):
        image_key = hash_settings(label.images_key, label.surfaces.tolist() if use_curves else None)
        tasks += [
            make_scoring_task(study, label, selector, f"{directory}/{hash_settings(key, image_key)}", use_curves)
            for selector, key in zip(selectors, selector_keys, strict=True)
        ]
    scores = study.cache.get_or_compute(
        "scores",
        tasks,
        code=(score_image, run_selector, source, [selector for selector in selectors if selector.device == "cpu"]),
        batch_size=max(len(selectors), 1),
        jobs=study.config.jobs if len(tests) > 4 and source.resolved_denoiser.device == "cpu" else 1,
        description=f"scoring {source.name}",
    )
    for offset, key in enumerate(selector_keys):
        seconds = sum(score["seconds"] for score in scores[offset :: len(selectors)])
        study.record_usage("scoring", hash_settings(source.name, key), seconds)
    study.evaluations.append(make_records(tests, selectors, scores, use_curves))
    return tabulate_scores(tests, selectors, scores)


def tabulate_scores(tests: LabelSet, selectors: Sequence[ParameterSelector], scores: list[dict]) -> pd.DataFrame:
    """Join the results of `score_image`, ordered by image and then by selector, with the oracle's."""
    rows = []
    for index in range(len(tests)):
        image = describe_image(tests, index)
        for selector, score in zip(selectors, scores[index * len(selectors) :], strict=False):
            measurements = {name: value for name, value in score.items() if name != "params"}
            params = {get_param_column(name): value for name, value in score["params"].items()}
            rows.append(image | {"method": selector.name, "seed": selector.seed} | measurements | params)
        rows.append(image | {"method": "oracle", "seed": 0, "psnr": image["oracle"], "seconds": np.nan})
    return pd.DataFrame(rows).assign(gap_db=lambda table: table["oracle"] - table["psnr"])


def separate_namesake_noises(scores: pd.DataFrame) -> pd.DataFrame:
    """Where different noises have the same label, replace it by their `noise_id`, so that they share no row."""
    if "noise_id" not in scores:
        return scores
    is_ambiguous = scores.groupby("noise")["noise_id"].transform("nunique").to_numpy() > 1
    return scores.assign(noise=np.where(is_ambiguous, scores["noise_id"], scores["noise"]))


def summarise_scores(
    scores: pd.DataFrame, paper_table: str = "", cell_columns: Sequence[str] = CELL_COLUMNS
) -> pd.DataFrame:
    """Return one row for each method and cell, with the gap that `paper_table` reports beside it.

    Gaps are averaged over images, then over seeds. `std` is the standard deviation of the seeds' mean gaps.
    """
    scores, keys = separate_namesake_noises(scores), ["method", *cell_columns]
    by_seed = scores.groupby([*keys, "seed"], sort=False).agg(
        psnr=("psnr", "mean"), gap_db=("gap_db", "mean"), images=("psnr", "size")
    )
    summary = by_seed.groupby(keys, sort=False).agg(
        psnr=("psnr", "mean"),
        gap_db=("gap_db", "mean"),
        std=("gap_db", "std"),
        seeds=("psnr", "size"),
        images=("images", "max"),
    )
    summary = summary.fillna({"std": 0}).reset_index()
    if "metric" in scores:  # the column `gap` is in the units of that metric
        gaps = scores.assign(gap=scores["best_score"] - scores["score"]).groupby([*keys, "metric"], sort=False)["gap"]
        summary = summary.merge(gaps.mean().reset_index(), on=keys, how="left")
    return summary.assign(paper_gap_db=[paper.get_gap(paper_table, row) for row in summary.to_dict("records")])


def compute_transfer_gap(estimates: LabelSet, truth: LabelSet, denoiser: Denoiser | None = None) -> float:
    """Return the mean gap in dB of the best parameters of `estimates` on the images of `truth`.

    The images are solved with `denoiser`, by default the denoiser of `truth`.
    """
    source, psnrs = replace(truth.source, denoiser=denoiser or truth.source.denoiser), []
    for index, point in enumerate(estimates.points):
        x, sample = truth.make_sample(index)
        psnrs.append(psnr(denoise_sample(sample, source, source.resolved_denoiser.space.decode_point(point)), x))
    return float(np.mean(truth.table["psnr"] - psnrs))


def make_comparison_images(
    tests: LabelSet, index: int, selectors: Sequence[ParameterSelector] = (), oracle_title: str = "oracle"
) -> list[tuple[str, Array]]:
    """Return titled versions of one test image: clean, noisy, and denoised by the oracle and by each selector."""
    (x, sample), source = make_evaluation_sample(tests, index % len(tests)), tests.source
    selections = {oracle_title: source.resolved_denoiser.space.decode_point(tests.points[index % len(tests)])}
    selections |= {selector.name: selector.select(sample, source) for selector in selectors}
    images = {"noisy": sample.image} | {name: denoise_sample(sample, source, each) for name, each in selections.items()}
    return [("clean\n", x), *((f"{name}\n{psnr(u, x):.2f} dB", u) for name, u in images.items())]


def time_selections_ms(selector: ParameterSelector, tests: LabelSet) -> list[float]:
    """Return the wall-clock time in milliseconds of selecting for each image, after one warm-up call."""
    durations = []
    for index in (0, *range(len(tests))):
        (_, sample), start = make_evaluation_sample(tests, index), time.perf_counter()
        selector.select(sample, tests.source)
        durations.append(time.perf_counter() - start)
    return [1000 * duration for duration in durations[1:]]
