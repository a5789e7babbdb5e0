import json
import pickle
from copy import deepcopy
from fractions import Fraction

import numpy as np
import pytest
import torch
from skimage import data

import hyperdn_lib as hd
from hyperdn_lib.data.authors_files import CHECKPOINT, find_authors_file
from hyperdn_lib.denoisers import get_denoiser
from hyperdn_lib.inference import authors_checkpoint
from hyperdn_lib.inference.predictor import load_pretrained
from hyperdn_lib.predictor.authors_network import AuthorsConvNeXt, AuthorsNetwork, AuthorsReadout
from hyperdn_lib.predictor.conditioning import Vocabulary, encode_configuration, get_slot_indices
from hyperdn_lib.predictor.training import TrainingConfig
from hyperdn_lib.search.labels import Source
from hyperdn_lib.study.evaluation import check_zero_shot
from hyperdn_lib.study.study import Study

CHECKPOINT_PATH = find_authors_file(CHECKPOINT)
requires_checkpoint = pytest.mark.skipif(not CHECKPOINT_PATH, reason="the checkpoint is not in HYPERDN_DATA/authors")


@requires_checkpoint
def test_predictions_match_outputs_of_authors_code():
    if not (path := CHECKPOINT_PATH.with_name("reference_outputs.json")).exists():
        pytest.skip("reference_outputs.json is not in HYPERDN_DATA/authors")
    cases = json.loads(path.read_text())
    assert any(case["params"].get("gamma", 1) < 1 for case in cases)  # below the search bound, so clipping would fail
    for case in cases:
        x = data.chelsea()[: case["height"], : case["width"]] / 255
        y = (x + 0.08 * np.random.default_rng(0).standard_normal(x.shape)).astype(np.float32)
        params = hd.predict(y, case["denoiser"], case["noise"], model="hyperdn-authors")
        assert params == pytest.approx(case["params"], rel=1e-4, abs=1e-6)


@requires_checkpoint
def test_unsupported_uses_raise_with_reason(crop):
    for denoiser, noise, message in (
        ("nll-tv", "poisson", "different likelihood"),
        ("nll-tgv-120", "poisson-gaussian", "different likelihood"),
        ("l2-tv", "gaussian", "use l2-tv-bregman"),
    ):
        with pytest.raises(ValueError, match=message):
            hd.predict(crop, denoiser, noise, model="hyperdn-authors")
    with pytest.raises(ValueError, match="not zero-shot"):
        check_zero_shot([load_pretrained("hyperdn-authors")])


def test_checkpoint_with_pickled_objects_is_rejected(tmp_path, monkeypatch):
    torch.save({"model_state_dict": Fraction(1, 2)}, tmp_path / "checkpoint.pt")
    monkeypatch.setattr(authors_checkpoint, "fetch_authors_file", lambda file: tmp_path / "checkpoint.pt")
    with pytest.raises(pickle.UnpicklingError, match="Weights only"):
        authors_checkpoint.load_authors_model()


@pytest.mark.parametrize(
    ("name", "packed_names"),
    [
        ("l2-tv", ["lam"]),
        ("l2-tgv", ["lam", "gamma"]),
        ("huber-tv", ["lam", "delta"]),
        ("huber-tgv", ["lam", "gamma", "delta"]),
    ],
)
def test_readout_packs_parameters_from_left(name, packed_names):
    head, denoiser = AuthorsReadout(4).requires_grad_(False), get_denoiser(name)
    head.gain.zero_()
    head.shortcut.bias.copy_(torch.arange(3))
    outputs = head(torch.zeros(1, 4), encode_configuration(Vocabulary(), denoiser, "gaussian", [{}]))
    assert outputs[0, get_slot_indices(denoiser)].tolist() == list(map(packed_names.index, denoiser.space.names))


def test_network_trains_on_new_prior_with_frozen_backbone_and_round_trips(tmp_path, crop):
    network = AuthorsNetwork(AuthorsConvNeXt("convnext_atto"), hidden=16)
    network.encoder.backbone.requires_grad_(False)
    study, denoiser = Study("quick", {"jobs": 1}, tmp_path), get_denoiser("nlm")
    label_sets = study.get_labels({Source(denoiser, "gaussian", "bundled-train", 32): 4})
    config = TrainingConfig(epochs=8, learning_rate=3e-3, validation_fraction=0, validation_count=2)
    (predictor,) = study.train(lambda: deepcopy(network), label_sets, config, 1)
    encoder = predictor.network.encoder
    torch.testing.assert_close(encoder.backbone.state_dict(), network.encoder.backbone.state_dict(), rtol=0, atol=0)
    assert not torch.equal(encoder.pools[0][0].weight, network.encoder.pools[0][0].weight)
    np.testing.assert_array_equal(predictor.network.get_bounds(denoiser), (denoiser.space.lower, denoiser.space.upper))
    predictor.save(tmp_path / "predictor")
    assert hd.Predictor.load(tmp_path / "predictor").predict(crop, denoiser) == predictor.predict(crop, denoiser)
