"""Parameter files. Profiles differ only in these values, never in code path."""

import difflib
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from ruamel.yaml import YAML, YAMLError

from hyperdn_lib.data import datasets
from hyperdn_lib.study import custom_data, paths

PROFILES = ("quick", "laptop", "paper")
EXECUTION_KEYS = {"jobs", "scheduler", "side_by_side"}  # they control parallelism, and change no result
RETIRED_KEYS = {"bregman_seeds", "bregman_images"}  # ignored in old files: `seeds` and `test_images` apply instead
Count = Annotated[int, Field(ge=1)]
Size = Annotated[int, Field(ge=16)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
ExampleDenoiser = Literal[
    "non_local_means", "wavelet", "inverse_tv", "blend", "blur", "wiener", "low_pass", "perona_malik"
]


def validate_dataset_name(name: str) -> str:
    """Return `name` if it is a built-in data set or a directory."""
    if name not in datasets.DATASET_NAMES and not custom_data.is_image_directory(name):
        raise ValueError(f"it is neither a directory nor one of {', '.join(datasets.DATASET_NAMES)}")
    return name


Dataset = Annotated[str, AfterValidator(validate_dataset_name)]
Variant = Literal[
    "plain-mlp", "slot-affine", "stage-0", "all-stages", "fewer-labels", "equal-steps", "wide-range", "composed"
]


class ProfileError(ValueError):
    """A parameter file or a parameter override is invalid."""


class Profile(BaseModel):
    """Every parameter of the study. params/quick.yml documents each one."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    profile: Literal["quick", "laptop", "paper"]
    jobs: Count | Literal[-1]
    side_by_side: Count
    pool: Dataset
    size: Size
    labels: Count
    large_pool: Dataset
    large_size: Size
    large_labels: Count
    smallest_scale: Annotated[float, Field(gt=0, le=1)]
    extra_labels: Count
    validation: Annotated[float, Field(gt=0, lt=1)]
    backbone: str
    pretrained: bool
    seeds: Count
    epochs: Count
    batch: Count
    rate: Positive
    checks: Count
    large_crops: Count
    plus_seeds: Count
    plus_epochs: Count
    plus_batch: Count
    plus_rate: Positive
    draws: Count
    main_test_set: Dataset
    test_sets: list[Dataset]
    unseen_set: Dataset
    test_images: Count
    test_size: Literal[0] | Size
    transfer_test_size: Literal[0] | Size | None
    test_crop_size: Size
    timing_images: Count
    blind_images: Count
    camera_pairs: Literal["bundled-pairs", "polyu"]
    mixed_denoisers: Annotated[list[Literal["huber-tv-admm", "huber-tgv-120"]], Field(min_length=1)]
    variants: list[Variant]
    mixed_seeds: Count | None
    tgv_seeds: Count | None
    tgv_epochs: Count | None
    mixed_labels: Count
    variant_labels: Count
    ablation_labels: Count | None
    ablation_seeds: Count | None
    mixed_backbone: str
    mixed_epochs: Count
    mixed_batch: Count
    mixed_test_set: Dataset
    mixed_tests: Count
    cnn_crops: Count
    prior: str
    shots: Annotated[list[Count], Field(min_length=1)]
    shot_denoisers: list[Literal["diffpir", "nlm"]]
    shot_methods: list[Literal["cnn", "hyperdn-imagenet", "hyperdn", "hyperdn-authors"]]
    extra_shots: Count | None
    shot_seeds: Count | None
    shot_labels: Count
    shot_size: Size
    shot_epochs: Count
    frozen_encoder: bool
    shot_test_set: Dataset
    shot_tests: Count
    made_up: Annotated[int, Field(ge=0)]
    adapted_denoisers: Annotated[list[ExampleDenoiser], Field(min_length=1)]
    adapted_tests: Count
    curve_points: Annotated[int, Field(ge=5)]
    tuning_test_set: Dataset
    tuning_images: Count
    tuning_denoisers: list[Literal["gaussian-blur", "l2-tv", "l2-tgv", "nlm", "dequip"]]
    dequip_size: Size
    transfer_size: Size
    transfer_shots: Annotated[list[Count], Field(min_length=1)]
    transfer_seeds: Count
    transfer_steps: Count
    transfer_tests: Count
    inverse_tests: Count
    speed_shapes: Annotated[list[Annotated[list[Size], Field(min_length=2, max_length=2)]], Field(min_length=2)]
    timing_seconds: Positive
    scheduler: str | None
    use_authors_files: bool
    committed: list[Literal["labels", "checkpoint"]]

    @model_validator(mode="after")
    def validate_consistency(self) -> Profile:
        """Check the constraints between parameters, above all that no test set is used for training."""
        for key in custom_data.POOL_KEYS:
            pool = getattr(self, key)
            if pool not in datasets.TRAINING_DATASETS and not custom_data.is_image_directory(pool):
                choices = ", ".join(datasets.TRAINING_DATASETS)
                raise ValueError(f"{key} must be a training set ({choices}) or a directory, not {pool}")
        if "diffpir" not in self.shot_denoisers or "hyperdn" not in self.shot_methods:
            raise ValueError("shot_denoisers must include diffpir, and shot_methods must include hyperdn")
        if self.main_test_set not in self.test_sets:
            raise ValueError("main_test_set must be one of test_sets")
        for key in ("test_sets", *custom_data.TEST_KEYS):
            if {self.pool, self.large_pool} & set(self.test_sets if key == "test_sets" else [getattr(self, key)]):
                raise ValueError(f"{key} must not contain the training sets pool and large_pool")
        if max(self.shots) > self.shot_labels:
            raise ValueError("shot_labels must be at least the largest of shots")
        custom_data.validate_directories(self)
        return self

    def is_unchanged(self) -> bool:
        """Return whether all parameters that affect results equal those of the named profile."""
        return self.model_dump(exclude=EXECUTION_KEYS) == load_profile(self.profile).model_dump(exclude=EXECUTION_KEYS)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parse YAML 1.2, in which 1e-3 is a number and a duplicate key is an error. `origin` is for the error message."""
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        raise ProfileError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error


def read_parameter_file(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file."""
    values = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise ProfileError(f"{path} must contain lines of the form 'name: value'")
    return values


def load_profile(profile: str = "quick", changes: dict[str, Any] | None = None) -> Profile:
    """Load a named profile or a YAML file, and apply `changes`.

    A file overrides the profile named by its `profile` key, by default `quick`.
    """
    if profile not in PROFILES and not Path(profile).is_file():
        raise ProfileError(f"profile must be {', '.join(PROFILES)} or a YAML file; {profile!r} is neither")
    if not isinstance(changes, dict | None):
        raise ProfileError(f'changes must be a dictionary, with colons, such as {{"labels": 40}}; got {changes!r}')
    values = {"profile": profile} if profile in PROFILES else read_parameter_file(Path(profile))
    values = custom_data.complete_directories(migrate_keys(values) | migrate_keys(changes or {}))
    base_profile = values["profile"] if values.get("profile") in PROFILES else "quick"
    defaults = read_parameter_file(paths.find_project_directory() / "params" / f"{base_profile}.yml")
    values = complete_test_sets(values, defaults)
    # With `use_authors_files: false`, the default `shot_methods` must not download the authors' checkpoint.
    if unquote_value(values.get("use_authors_files"), False) is False:
        defaults["shot_methods"] = [method for method in defaults["shot_methods"] if method != "hyperdn-authors"]
    try:
        return Profile.model_validate(defaults | {key: unquote_value(values[key], defaults.get(key)) for key in values})
    except ValidationError as error:
        by_parameter = groupby(error.errors(), lambda details: details["loc"][:1])
        raise ProfileError("; ".join(describe_errors(list(errors)) for _, errors in by_parameter)) from None


def migrate_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Convert the parameters of an earlier release to the current ones."""
    values = {key: value for key, value in values.items() if key not in RETIRED_KEYS}
    if "head_labels" in values:  # it applied to Table 7 alone, unless `ablation_labels` was set
        head_labels = values.pop("head_labels")
        values["ablation_labels"] = values.get("ablation_labels") or head_labels
    return values


def complete_test_sets(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """If only one of `test_sets` and `main_test_set` is given, make the other's default consistent with it."""
    test_sets, main_test_set = ((defaults | values)[key] for key in ("test_sets", "main_test_set"))
    if not isinstance(test_sets, list) or not test_sets or main_test_set in test_sets:
        return values
    return {"test_sets": [main_test_set], "main_test_set": test_sets[0]} | values


def unquote_value(value: Any, default: Any) -> Any:
    """Parse a quoted number or Boolean if `default` shows that the parameter has such a type."""
    if isinstance(value, list) and isinstance(default, list) and default:
        return [unquote_value(item, default[0]) for item in value]
    return parse_yaml(value, repr(value)) if isinstance(value, str) and isinstance(default, int | float) else value


def describe_errors(errors: list[Any]) -> str:
    """Format pydantic's errors for one parameter. A union type gives one error for each alternative."""
    if not errors[0]["loc"]:
        return str(errors[0]["ctx"]["error"])
    name = str(errors[0]["loc"][0])
    if name not in Profile.model_fields:
        matches = difflib.get_close_matches(name.lower(), Profile.model_fields, 1)
        return f"unknown parameter {name!r}" + (f" (did you mean {matches[0]!r}?)" if matches else "")
    expected = ", or ".join(dict.fromkeys(error["msg"].lower() for error in errors))
    return f"parameter {name!r} is {errors[0]['input']!r}: {expected}"


def get_default_output_directory(config: Profile) -> Path:
    """Return results/<profile>, or results/<profile>-changed so that a changed run overwrites no committed result."""
    return paths.get_results_directory() / (config.profile if config.is_unchanged() else f"{config.profile}-changed")
