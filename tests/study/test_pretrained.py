from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pandas as pd
import pytest
import timm
import torch

import hyperdn_lib as hd
from hyperdn_lib.predictor.encoders import BUNDLED_BACKBONE, ConvNeXt
from hyperdn_lib.study import experiments, profiles
from hyperdn_lib.study.study import Study
from hyperdn_lib.utils.cache_keys import compute_cache_key

TRAININGS = {
    "hyperdn": (experiments.train_hyperdn, experiments.HYPERDN_KEYS),
    "plus": (experiments.train_plus, experiments.PLUS_KEYS),
    "converged": (experiments.train_converged, experiments.CONVERGED_KEYS),
    "mixed": (
        partial(experiments.train_mixed_noise, denoiser="huber-tv-admm", mixture="bw-impulse+gaussian"),
        experiments.MIXED_KEYS,
    ),
}


class RecordingStudy(Study):
    """Records each training's inputs instead of labelling and training."""

    def __init__(self, changes=None):
        super().__init__("quick", changes)
        self.requests = []

    def get_labels(self, label_counts, save=False):
        self.requests.append(label_counts)
        return [SimpleNamespace(source=source) for source in label_counts]

    def train(self, build_network, label_sets, config, seed_count):
        self.requests.append((build_network, config))
        return []


@pytest.mark.parametrize(
    ("name", "denoiser", "model"),
    [
        ("hyperdn", "l2-tv-bregman", "hyperdn"),
        ("plus", "l2-tv-bregman", "hyperdn+"),
        ("converged", "l2-tv", "hyperdn+"),
    ],
)
def test_quick_loads_shipped_model_and_reports_it(name, denoiser, model, crop, capsys):
    study, y = RecordingStudy({"test_images": 1, "seeds": 3, "plus_seeds": 3}), hd.add_noise(crop, "gaussian", 0).image
    (predictor,) = TRAININGS[name][0](study)
    assert predictor.predict(y, denoiser) == hd.predict(y, denoiser, model=model) and not study.requests
    output = capsys.readouterr().out
    assert f"Loaded `{model}`" in output and "Only seed 0 is committed" in output


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"epochs": 7}, {}, "change to `epochs`"),
        ({}, {"build_network": lambda config: None}, "change to `build_network`"),
        ({}, {"make_config": lambda config: replace(experiments.make_paper_config(config), epochs=1)}, "`make_config`"),
        ({"committed": []}, {}, ""),
        ({}, {"from_scratch": True}, ""),
    ],
)
def test_edit_trains_instead_of_loading(changes, arguments, message, capsys):
    study = RecordingStudy(changes)
    assert experiments.train_hyperdn(study, **arguments) == [] and study.requests
    output = capsys.readouterr().out
    assert message in output and "Loaded" not in output


@pytest.mark.parametrize("name", TRAININGS)
def test_listed_keys_cover_every_numeric_parameter_that_changes_training(name):
    train, listed_keys = TRAININGS[name]
    defaults = profiles.load_profile()

    def record_requests(**changes):
        study = RecordingStudy()
        study.config = defaults.model_copy(update=changes)
        train(study, from_scratch=True)
        return [request if isinstance(request, dict) else request[1] for request in study.requests]

    expected = record_requests()
    numbers = {key: value for key, value in defaults.model_dump().items() if type(value) in (int, float)}
    influential = {key for key, value in numbers.items() if record_requests(**{key: value // 2}) != expected}
    assert influential == set(listed_keys) & set(numbers)


def test_bundled_backbone_needs_no_download_and_ignores_seed(monkeypatch):
    create_model, keys = timm.create_model, []

    def create_offline(name, pretrained, **options):
        assert not pretrained
        return create_model(name, pretrained, **options)

    monkeypatch.setattr(timm, "create_model", create_offline)
    for seed, stages in enumerate([(0, 1), (0,)]):
        torch.manual_seed(seed)
        keys.append(compute_cache_key(ConvNeXt(BUNDLED_BACKBONE, stages, True).backbone.stages_0.state_dict().copy()))
    assert keys[0] == keys[1]


def test_seed_count_overrides_the_seeds_of_pretraining(monkeypatch):
    study = RecordingStudy({"committed": [], "seeds": 3})
    monkeypatch.setattr(study, "train", lambda build_network, label_sets, config, seed_count: [None] * seed_count)
    assert len(experiments.train_hyperdn(study)) == 3 and len(experiments.train_hyperdn(study, seed_count=1)) == 1


@pytest.mark.parametrize("name", ["mixed-huber-tv-admm", "cnn-huber-tv-admm-bw-impulse", "cnn-huber-tv-admm-gaussian"])
def test_committed_checkpoint_history_equals_seed_0_of_the_committed_curves(name):
    study = Study("quick")
    predictor = study.load_committed_predictor(name)
    curves = pd.read_csv(study.committed_directory / "05_mixed_noise/curves.csv")
    method = name.replace("mixed-huber-tv-admm", "hyperdn").replace("cnn-huber-tv-admm-", "cnn on ")
    expected = curves[(curves["denoiser"] == "huber-tv-admm") & (curves["method"] == method) & (curves["seed"] == 0)]
    losses = [entry["validation_loss"] for entry in predictor.notes["history"]]
    assert losses == pytest.approx(list(expected["validation_loss"]), rel=1e-5)
