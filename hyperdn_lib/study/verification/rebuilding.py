"""Rebuilds the sources and selectors that a score file describes. A file can name only the functions listed here."""

import json
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hyperdn_lib.denoisers import DENOISERS
from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.denoisers.diffpir import DiffPIR
from hyperdn_lib.denoisers.search_space import Hyperparameter, SearchSpace
from hyperdn_lib.inference.predictor import PRETRAINED_PATHS, Predictor
from hyperdn_lib.predictor.trained_model import TrainedModel
from hyperdn_lib.search.labels import Source
from hyperdn_lib.study import baselines, evaluation
from hyperdn_lib.study.example_denoisers import EXAMPLE_DENOISERS
from hyperdn_lib.study.verification.records import hash_weights

SELECT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "predict_params": evaluation.predict_params,
    "select_constant": baselines.select_constant,
    "select_by_power_law": baselines.select_by_power_law,
    "select_by_sure": baselines.select_by_sure,
    "select_by_tuning": baselines.select_by_tuning,
}


def convert_lists(values: dict[str, Any]) -> dict[str, Any]:
    """Restore the tuples that JSON stores as lists."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def rebuild_denoiser(name: str, hyperparameters: list[dict], settings: dict[str, Any]) -> Denoiser:
    """Return the library's denoiser `name` with the stored grid. Raise ValueError for an unknown name."""
    known = DENOISERS | EXAMPLE_DENOISERS
    if name not in known:
        raise ValueError(f"the denoiser {name!r} is not part of the library, so its scores cannot be recomputed")
    denoiser = DiffPIR(**settings, name=name) if isinstance(known[name], DiffPIR) else copy(known[name])
    denoiser.space = SearchSpace(Hyperparameter(**convert_lists(each)) for each in hyperparameters)
    return denoiser


def rebuild_source(text: str) -> Source:
    """Invert `records.encode_source`."""
    values = convert_lists(json.loads(text))
    values["denoiser"] = rebuild_denoiser(**values["denoiser"])
    return Source(**values)


def load_committed_models(directory: Path) -> dict[str, TrainedModel]:
    """Return the shipped models and those in the results `directory`, by the hash of their weights."""
    paths = [path for path in PRETRAINED_PATHS.values() if path.exists()] + sorted(
        directory.glob("checkpoints/*.safetensors")
    )
    return {hash_weights(model.network): model for path in paths for model in Predictor.load(path).models}


def rebuild_selector(text: str, models: dict[str, TrainedModel]) -> Callable[..., Any] | None:
    """Invert `records.encode_selector`. Return None if the function is not listed, or a model is not in `models`."""

    def decode_object(values: dict[str, Any]) -> Any:
        if set(values) != {"weights", "known"}:
            return values
        pairs = zip(values["weights"], values["known"], strict=True)
        return Predictor([replace(models[key], known=[*map(tuple, known)]) for key, known in pairs])

    try:
        call = json.loads(text, object_hook=decode_object)
        return partial(SELECT_FUNCTIONS[call["function"]], *call["args"], **call["keywords"])
    except KeyError:
        return None
