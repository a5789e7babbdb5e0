"""Reading and writing predictors as safetensors files, in the format that docs/formats.md describes."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from hyperdn_lib.inference.adapter import Adapter
from hyperdn_lib.inference.migrations import migrate_header
from hyperdn_lib.predictor.authors_network import AuthorsConvNeXt, AuthorsNetwork, AuthorsReadout
from hyperdn_lib.predictor.baseline_cnn import ConvolutionalEncoder, PerConfigurationCNN
from hyperdn_lib.predictor.encoders import ConvNeXt
from hyperdn_lib.predictor.heads import PlainHead, SlotAffine, SlotReadout
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.trained_model import TrainedModel
from hyperdn_lib.predictor_plus.encoders import GaussianEncoder, ImpulseEncoder, MixtureEncoder, StatisticsEncoder
from hyperdn_lib.predictor_plus.network import CurveReadout, PlusNetwork
from hyperdn_lib.utils.devices import PrivateGenerator
from hyperdn_lib.utils.files import write_atomically

FORMATS = ("1", "2", "3", "4")
# The only classes that a file can name. The keys are stored data, and must not follow a class's renaming.
ENCODERS = {
    "ConvNeXt": ConvNeXt,
    "ConvolutionalEncoder": ConvolutionalEncoder,
    "AuthorsConvNeXt": AuthorsConvNeXt,
    "Statistics": StatisticsEncoder,
    "MixtureStatistics": MixtureEncoder,
    "GaussianStatistics": GaussianEncoder,
    "ImpulseStatistics": ImpulseEncoder,
}
HEADS = {
    "SlotReadout": SlotReadout,
    "CurveReadout": CurveReadout,
    "PlainHead": PlainHead,
    "SlotAffine": SlotAffine,
    "AuthorsReadout": AuthorsReadout,
}


def get_tensor_prefix(model_index: int) -> str:
    return f"specialist-{model_index}/" if model_index else "network/"


def get_stored_name(module: nn.Module, registry: Mapping[str, type]) -> str:
    """The registry's key for the module's class. An unregistered class gets its qualified name, which is no key."""
    cls = type(module)
    return next((key for key in registry if registry[key] is cls), f"{cls.__module__}.{cls.__name__}")


def compute_checksum(header: str, tensors: dict[str, Tensor]) -> str:
    checksum = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        checksum.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def make_blueprint(network: Network) -> dict[str, Any]:
    """The JSON description from which `build_network` reconstructs the architecture."""
    return {
        "encoder": get_stored_name(network.encoder, ENCODERS),
        "encoder_options": network.encoder.options,
        "head": get_stored_name(network.head, HEADS),
        "options": network.options | {"in_ranges": isinstance(network, PlusNetwork)},
        "vocabulary": asdict(network.vocabulary),
    }


def build_network(blueprint: dict[str, Any]) -> Network:
    encoder, head, options = blueprint["encoder"], blueprint["head"], dict(blueprint["options"])
    if encoder not in ENCODERS or head not in HEADS:
        raise ValueError(
            f"encoder={encoder} or head={head} is not a library class: build the network and pass network="
        )
    network_class = PlusNetwork if options.pop("in_ranges") else AuthorsNetwork if head == "AuthorsReadout" else Network
    with PrivateGenerator():
        if encoder == "ConvolutionalEncoder":  # the baseline CNN has its own trunk
            return PerConfigurationCNN()
        return network_class(ENCODERS[encoder](**blueprint["encoder_options"]), HEADS[head], **options)


def write_predictor(path: str | Path, models: Sequence[TrainedModel], adapters: dict[str, Adapter]) -> None:
    general, *specialists = [
        {"blueprint": make_blueprint(model.network), "known": model.known, "notes": model.notes} for model in models
    ]
    stored_adapters = {key: adapter.to_dict() for key, adapter in adapters.items()}
    header = json.dumps(general | {"adapters": stored_adapters, "specialists": specialists})
    tensors = {
        get_tensor_prefix(index) + name: value.cpu().contiguous()
        for index, model in enumerate(models)
        for name, value in model.network.state_dict().items()
    }
    metadata = {"format": FORMATS[-1], "predictor": header, "checksum": compute_checksum(header, tensors)}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, metadata))


def read_predictor(path: str | Path, network: Network | None = None) -> tuple[list[TrainedModel], dict[str, Adapter]]:
    """Read the models and the adapters. `network`, if given, receives the general model's weights."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a saved predictor ({error})") from error
    if "predictor" not in metadata:
        raise ValueError(f"{path} contains tensors, but is not a saved predictor")
    if (version := metadata.get("format")) not in FORMATS:
        raise ValueError(f"{path} is in predictor format {version}; this HyperDn reads 1 to {FORMATS[-1]}")
    if int(version) >= 4 and metadata.get("checksum") != compute_checksum(metadata["predictor"], tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    header = json.loads(metadata["predictor"])
    if int(version) < 4:
        if not any(Path(path).read_bytes()[-8:]):  # these formats have no checksum, but trained weights are non-zero
            raise ValueError(f"{path} is damaged: it ends in zeros")
        migrate_header(header, int(version))
    models = [
        restore_model(entry, tensors, get_tensor_prefix(index), None if index else network)
        for index, entry in enumerate([header, *header["specialists"]])
    ]
    return models, {key: Adapter.from_dict(stored) for key, stored in header["adapters"].items()}


def restore_model(
    entry: dict[str, Any], tensors: dict[str, Tensor], prefix: str, network: Network | None
) -> TrainedModel:
    """Load one model's header `entry`, and the tensors whose names start with `prefix`, into a network."""
    network, vocabulary = network or build_network(entry["blueprint"]), entry["blueprint"]["vocabulary"]
    for kind, copy_from in (("data_terms", "other"), ("priors", "other"), ("roles", "lam")):
        for token in vocabulary.get(kind, []):
            network.add_token(kind, token, copy_from)
    network.vocabulary.terms, network.vocabulary.ranges = vocabulary["terms"], vocabulary["ranges"]
    network.vocabulary.calibrations = vocabulary.get("calibrations", {})
    network.load_state_dict({key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)})
    return TrainedModel(
        network.to(network.preferred_device, torch.float32).eval(), list(map(tuple, entry["known"])), entry["notes"]
    )
