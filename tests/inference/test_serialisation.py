from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import hyperdn_lib as hd
from hyperdn_lib.inference.predictor import load_pretrained
from hyperdn_lib.predictor.encoders import ConvNeXt, Encoder
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.trained_model import TrainedModel
from hyperdn_lib.predictor_plus.network import PlusNetwork

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"


@pytest.mark.parametrize("version", [1, 2, 3, 4, None])
@pytest.mark.parametrize("byte_count", [16, 5000])
def test_file_with_zeroed_tail_raises(version, byte_count, tmp_path):
    path = tmp_path / "predictor"
    load_pretrained().save(path)
    content = (RELEASED_DIRECTORY / f"predictor-format-{version}.safetensors" if version else path).read_bytes()
    path.write_bytes(content[:-byte_count] + bytes(byte_count))
    with pytest.raises(ValueError, match="damaged"):
        hd.Predictor.load(path)


def test_convnext_predictor_round_trip(tmp_path, crop):
    model = TrainedModel(Network(ConvNeXt("convnext_atto")), [("huber-tgv", "gaussian")], {"author": "a test"})
    saved = hd.Predictor([model])
    saved.save(tmp_path / "predictor")
    loaded = hd.Predictor.load(tmp_path / "predictor")
    assert loaded.notes == saved.notes
    for y in (crop, crop[:3, :2, 0]):
        assert loaded.predict(y, "huber-tgv") == pytest.approx(saved.predict(y, "huber-tgv"), rel=1e-4)


def test_custom_encoder_loads_into_given_network(tmp_path, crop):
    class Statistics(Encoder):  # the name is a key of the registry, but the class is not the registered one
        width = 3

        def forward(self, batch):
            return batch.std((2, 3))

    saved = hd.Predictor([TrainedModel(PlusNetwork(Statistics()), [("l2-tv", "gaussian")])])
    saved.save(tmp_path / "predictor")
    with pytest.raises(ValueError, match="pass network="):
        hd.Predictor.load(tmp_path / "predictor")
    loaded = hd.Predictor.load(tmp_path / "predictor", PlusNetwork(Statistics()))
    assert loaded.predict(crop, "l2-tv") == pytest.approx(saved.predict(crop, "l2-tv"))


def test_files_of_other_formats_raise(tmp_path):
    torch.save({}, tmp_path / "pickle")
    save_file({}, tmp_path / "tensors", {"a": "b"})
    save_file({}, tmp_path / "newer", {"format": "99", "predictor": "{}"})
    for name, message in (
        ("pickle", "not a saved predictor"),
        ("tensors", "not a saved predictor"),
        ("newer", "format 99"),
    ):
        with pytest.raises(ValueError, match=message):
            hd.Predictor.load(tmp_path / name)
