"""Checks or downloads all that a run will read, so that it cannot stop hours later for a missing file."""

import ast
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import nbformat
import timm

from hyperdn_lib.data.authors_files import CHECKPOINT, ORACLE_LABELS, fetch_authors_file
from hyperdn_lib.data.datasets import index_dataset
from hyperdn_lib.data.download import DataError
from hyperdn_lib.denoisers.diffpir.priors import load_prior
from hyperdn_lib.predictor.encoders import ConvNeXt
from hyperdn_lib.study import custom_data
from hyperdn_lib.study.profiles import Profile, ProfileError

DATASET_KEYS = (*custom_data.POOL_KEYS, *custom_data.TEST_KEYS, "test_sets", "camera_pairs")
BACKBONE_KEYS = ("backbone", "mixed_backbone")


def find_used_names(notebooks: Sequence[Path]) -> set[str]:
    """Return the identifiers and quoted names in the notebooks' code, and in the study's functions that it reaches."""
    definitions: dict[str, str] = {}
    for path in Path(__file__).parents[1].glob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef):
                definitions[node.name] = definitions.get(node.name, "") + ast.unparse(node)
    cells = [cell for path in notebooks for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    names: set[str] = set()
    sources = [cell.source for cell in cells]
    while sources:
        source = sources.pop()
        new_names = {*re.findall(r"\w+", source), *re.findall(r'"([\w-]+)"', source)} - names
        names |= new_names
        sources += [definitions[name] for name in new_names if name in definitions]
    return names


def _read_dataset(name: str) -> None:
    for load_photo in index_dataset(name).values():
        load_photo()


def _plan_checks(config: Profile, names: set[str]) -> dict[str, Callable[[], object]]:
    """Map a description of each input that code with these `names` reads to a function that loads it."""
    checks: dict[str, Callable[[], object]] = {}
    for key, value in config.model_dump(include=names).items():
        if key in DATASET_KEYS:
            checks |= {name: partial(_read_dataset, name) for name in (value if isinstance(value, list) else [value])}
        elif key in BACKBONE_KEYS and config.pretrained:
            # The package includes only the first two stages of the default backbone.
            stages = (0, 1, 2, 3) if "all-stages" in names and "all-stages" in config.variants else (0, 1)
            checks[f"the ImageNet weights of {value}"] = partial(ConvNeXt, value, stages, pretrained=True)
        elif key == "prior":
            checks[f"the prior {value}"] = partial(load_prior, value)
    fine_tunes_checkpoint = "shot_methods" in names and "hyperdn-authors" in config.shot_methods
    if fine_tunes_checkpoint or (config.use_authors_files and "hyperdn-authors" in names):
        checks["the authors' checkpoint"] = partial(fetch_authors_file, CHECKPOINT)
    if config.use_authors_files and "authors_labels" in names:
        checks["the authors' labels"] = partial(fetch_authors_file, ORACLE_LABELS)
    return checks


def check_data(config: Profile, notebooks: Sequence[Path]) -> None:
    """Load every data set and pretrained network that `notebooks` use. Raise one ProfileError for all that fail."""
    for key in BACKBONE_KEYS:
        if not timm.is_model(getattr(config, key)):
            raise ProfileError(f"parameter {key!r} is {getattr(config, key)!r}: timm has no such model")
    problems = []
    for description, check in _plan_checks(config, find_used_names(notebooks)).items():
        try:
            check()
        except Exception as error:  # each model hub's client raises its own types
            problems.append(str(error) if isinstance(error, DataError) else f"{description} cannot be loaded: {error}")
    if problems:
        raise ProfileError("\n".join(["nothing was run, because data is missing:", *dict.fromkeys(problems)]))
