"""Encoding of the configuration (denoiser and noise) on which the network is conditioned."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.noise.models import get_noise

SCALES = ("none", "log", "linear")
SLOT_COUNT = 3
DEFAULT_SLOT_INDICES = {"delta": 0, "chroma": 0, "lam": 1, "gamma": 2}  # by role


@dataclass
class Vocabulary:
    """The tokens of a network's embedding tables, in row order. `Network.register_denoiser` extends it."""

    data_terms: list[str] = field(default_factory=lambda: ["l2", "huber", "nll", "other"])
    priors: list[str] = field(default_factory=lambda: ["tv", "tgv", "colour-tv", "colour-tgv", "diffpir", "other"])
    roles: list[str] = field(default_factory=lambda: ["pad", "delta", "lam", "gamma", "chroma"])
    terms: dict[str, list[str]] = field(default_factory=dict)  # denoiser name → [data term, prior]
    ranges: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # denoiser name → coordinate bounds
    calibrations: dict[str, list[list[float]]] = field(default_factory=dict)  # denoiser name → [scales, offsets]


DEFAULT_VOCABULARY = Vocabulary()


class TokenTable(NamedTuple):
    """A weight tensor that has one slice along `axis` for each token in the `Vocabulary` field `kind`."""

    kind: str
    weight: Tensor
    axis: int = 0


class TokenModule(nn.Module):
    """A module whose weights grow with the vocabulary."""

    def get_token_tables(self) -> list[TokenTable]:
        raise NotImplementedError


class Condition(NamedTuple):
    """A batch of B configurations, (d, r; c) in the paper."""

    data_term: Tensor  # B token indices
    prior: Tensor  # B token indices
    noise: Tensor  # B×6 flags: unknown, Gaussian, Poisson, impulse, bw impulse, rgb impulse
    metadata: Tensor  # B×5: applicable, observed, log₁₀ gain, log₁₀ read noise, background
    role: Tensor  # B×3 token indices, 0 for padding
    scale: Tensor  # B×3 indices into SCALES

    def select_rows(self, rows: Any, device: torch.device) -> Condition:
        return Condition(*(tensor[rows].to(device) for tensor in self))


def get_slot_indices(denoiser: Denoiser) -> list[int]:
    """The index of each hyperparameter in the padded output vector: its role's default, else the first unused one."""
    if len(denoiser.space.names) > SLOT_COUNT:
        raise ValueError(
            f"the network has {SLOT_COUNT} output slots, but {denoiser.name} has {len(denoiser.space.names)} "
            "hyperparameters; hd.adapt supports any number"
        )
    indices: list[int] = []
    for role in (hyperparameter.role for hyperparameter in denoiser.space.hyperparameters):
        unused = [index for index in range(SLOT_COUNT) if index not in indices]
        indices.append(DEFAULT_SLOT_INDICES[role] if DEFAULT_SLOT_INDICES.get(role) in unused else unused[0])
    return indices


def encode_noise(noise: Noise) -> list[bool]:
    """The paper's multi-hot noise code. Camera noise and a user's noise set only the "unknown" flag."""
    families = [noise.has_gaussian, noise.has_poisson, noise.has_impulses]
    impulse_flags = [noise.has_pixel_impulses, noise.has_impulses and not noise.has_pixel_impulses]
    return [not any(families) and not noise.is_absent, *families, *impulse_flags]


def encode_metadata(denoiser: Denoiser, observed: dict[str, float]) -> list[float]:
    """One row of `Condition.metadata`."""
    if not denoiser.needs_gain or not observed:
        return [denoiser.needs_gain, 0, 0, 0, 0]
    return [1, 1, math.log10(observed["gain"]), math.log10(max(observed.get("read_noise", 0), 1e-3)), 0]


def encode_configuration(
    vocabulary: Vocabulary, denoiser: Denoiser, noise: str | Noise, observed: Sequence[dict[str, float]]
) -> Condition:
    """Encode one configuration, with one row for each image's camera levels in `observed`."""
    role, scale = [0] * SLOT_COUNT, [0] * SLOT_COUNT
    for hyperparameter, index in zip(denoiser.space.hyperparameters, get_slot_indices(denoiser), strict=True):
        role[index], scale[index] = vocabulary.roles.index(hyperparameter.role), SCALES.index(hyperparameter.scale)
    data_term, prior = vocabulary.terms.get(denoiser.name, (denoiser.data_term, denoiser.prior))
    row_count = len(observed)
    return Condition(
        torch.tensor([vocabulary.data_terms.index(data_term)] * row_count),
        torch.tensor([vocabulary.priors.index(prior)] * row_count),
        torch.tensor([encode_noise(get_noise(noise))] * row_count, dtype=torch.float32),
        torch.tensor([encode_metadata(denoiser, levels) for levels in observed], dtype=torch.float32),
        torch.tensor([role] * row_count),
        torch.tensor([scale] * row_count),
    )


class ConditionEncoder(TokenModule):
    """Concatenates four embeddings of `size` values: data term, prior, noise flags and metadata."""

    def __init__(self, size: int = 16) -> None:
        super().__init__()
        self.width = 4 * size
        self.data_term = nn.Embedding(len(DEFAULT_VOCABULARY.data_terms), size)
        self.prior = nn.Embedding(len(DEFAULT_VOCABULARY.priors), size)
        self.noise = nn.Sequential(nn.Linear(6, size), nn.GELU(), nn.Linear(size, size))
        self.metadata = nn.Sequential(nn.Linear(5, size), nn.GELU(), nn.Linear(size, size))

    def get_token_tables(self) -> list[TokenTable]:
        return [TokenTable("data_terms", self.data_term.weight), TokenTable("priors", self.prior.weight)]

    def forward(self, condition: Condition) -> Tensor:
        tokens = [self.data_term(condition.data_term), self.prior(condition.prior)]
        return torch.cat([*tokens, self.noise(condition.noise), self.metadata(condition.metadata)], dim=1)
