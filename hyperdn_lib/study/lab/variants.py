"""The settings that a variant can change, and the network that they describe."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

from torch import Tensor, nn

from hyperdn_lib.denoisers.search_space import validate_number
from hyperdn_lib.noise.base import NOISE_NAMES, Noise
from hyperdn_lib.noise.models import GAUSSIAN
from hyperdn_lib.predictor.conditioning import Condition, encode_noise
from hyperdn_lib.predictor.encoders import Encoder
from hyperdn_lib.predictor.heads import SlotReadout
from hyperdn_lib.predictor.losses import Loss, compute_slot_mse
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.study.lab.features import FrozenFeatures


def encode_noise_one_hot(noise: Noise) -> list[bool]:
    """A noise code with one flag for each name. Training on single noises never sets a mixture's flag."""
    return [noise.name == name for name in NOISE_NAMES]


def encode_noise_constant(noise: Noise) -> list[bool]:
    """A noise code that is the same for every noise, so that the network must recognise the noise in the image."""
    return [False]


class UnconditionedHead(nn.Module):
    """Adapts a module that takes only the trunk's features, such as an `nn.Sequential`, to a head's signature."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, h: Tensor, condition: Condition) -> Tensor:
        return self.module(h)


@dataclass(frozen=True)
class Settings:
    """Everything that determines one variant's training, except the seed. docs/ablations.md describes each field."""

    encoder: Callable[[], Encoder] = FrozenFeatures
    noise_code: Callable[[Noise], Sequence[float]] = encode_noise
    trunk: Callable[[int], nn.Module] | None = None
    width: int = 64
    dropout: float = 0.0
    head: Callable[[int], nn.Module] = SlotReadout
    loss: Loss = compute_slot_mse
    sources: Sequence[str] | None = None
    labels_per_source: int | None = None
    step_count: int = 350
    batch_size: int = 128
    learning_rate: float = 6e-3
    weight_decay: float = 0.3

    def __post_init__(self) -> None:
        for name in ("encoder", "noise_code", "trunk", "head", "loss"):
            value = getattr(self, name)
            if isinstance(value, nn.Module) or not (callable(value) or (name == "trunk" and value is None)):
                raise TypeError(f"{name} must be a class or a function, which each seed calls again; got {value!r}")
        for name in ("width", "labels_per_source", "step_count", "batch_size"):
            value = getattr(self, name)
            is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
            if not is_count and not (name == "labels_per_source" and value is None):
                raise ValueError(f"{name} must be a positive integer; got {value!r}")
        validate_number("learning_rate", self.learning_rate)
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1; got {self.dropout!r}")
        if self.trunk and self.dropout:
            raise ValueError("dropout applies only to the default trunk; set it to 0, and add nn.Dropout to the trunk")

    def apply_changes(self, changes: Mapping[str, Any]) -> Settings:
        """Return a copy with the fields in `changes` replaced."""
        if not isinstance(changes, Mapping):
            raise TypeError(f'the changes must be a dictionary, such as {{"width": 32}}; got {changes!r}')
        names = [field.name for field in fields(self)]
        if unknown := [name for name in changes if name not in names]:
            suggestions = difflib.get_close_matches(str(unknown[0]), names, 1) or names
            raise ValueError(f"unknown setting {unknown[0]!r}; use {', '.join(suggestions)}")
        return replace(self, **changes)

    def build_head(self, width: int) -> nn.Module:
        """Return a new head that takes the trunk's features and the condition."""
        head = self.head(width)
        return UnconditionedHead(head) if len(inspect.signature(head.forward).parameters) == 1 else head

    def build_network(self) -> Network:
        """Return a new network.

        Custom parts are created last, so that under one seed the variants start with the same weights in the trunk.
        """
        network = Network(self.encoder(), self.build_head, self.width, self.dropout)
        noise_layers, code_length = network.conditions.noise, len(self.noise_code(GAUSSIAN))
        if code_length != noise_layers[0].in_features:
            noise_layers[0] = nn.Linear(code_length, noise_layers[0].out_features)  # type: ignore[arg-type]
        if self.trunk:
            network.trunk = nn.Sequential(self.trunk(self.width))
        return network
