"""The network of the paper's Figure 2: image encoder and condition encoder → trunk → head."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, nn

from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.predictor.conditioning import (
    Condition,
    ConditionEncoder,
    TokenModule,
    TokenTable,
    Vocabulary,
    encode_configuration,
    get_slot_indices,
)
from hyperdn_lib.predictor.encoders import Encoder
from hyperdn_lib.predictor.heads import SlotReadout
from hyperdn_lib.utils.devices import DEVICE, limit_torch_threads


class Network(TokenModule):
    """Predicts the padded vector (log₁₀ δ, log₁₀ λ, γ)."""

    def __init__(
        self,
        encoder: Encoder,
        head: Callable[[int], nn.Module] = SlotReadout,
        hidden: int = 512,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.options = {"hidden": hidden, "dropout": dropout}
        self.encoder, self.conditions, self.vocabulary = encoder, ConditionEncoder(), Vocabulary()
        self.trunk = nn.Sequential()
        for width in (encoder.width + self.conditions.width, hidden):
            self.trunk += nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Dropout(dropout))
        self.head = head(hidden)
        self.log_variance = nn.Parameter(torch.zeros(len(self.vocabulary.roles)))  # one for each role (Eq. 5)

    def compute_features(self, batch: Tensor, condition: Condition) -> Tensor:
        """The trunk's output h."""
        encoded = self.encoder(batch)
        h = self.trunk(torch.cat([encoded, self.conditions(condition)], dim=1))
        return h + encoded if self.encoder.is_residual else h

    def forward(self, batch: Tensor, condition: Condition) -> Tensor:
        return self.head(self.compute_features(batch, condition), condition)

    def decode_outputs(self, outputs: Tensor, denoiser: Denoiser) -> Tensor:
        """Convert a batch of padded outputs to the denoiser's search coordinates."""
        matrix, offset = map(outputs.new_tensor, self.get_output_transform(denoiser))
        return outputs[:, get_slot_indices(denoiser)] @ matrix + offset

    def get_output_transform(self, denoiser: Denoiser) -> tuple[Array, Array]:
        """The matrix and offset of the affine map from the active outputs to the search coordinates."""
        matrix = np.eye(len(denoiser.space.names))
        for column, hyperparameter in enumerate(denoiser.space.hyperparameters):
            if hyperparameter.relative_to:  # the coordinate is the logarithm of a ratio, such as log δ − log λ
                matrix[denoiser.space.names.index(hyperparameter.relative_to), column] = -1
        scales, offsets = self.vocabulary.calibrations.get(denoiser.name, (1, 0))  # set by fine-tuning
        return matrix * scales, np.zeros(len(matrix)) + offsets

    def limit_threads(self) -> AbstractContextManager[None]:
        """Use one thread on precomputed features: more threads are no faster, and much slower under CPU contention."""
        return limit_torch_threads(1 if self.encoder.uses_precomputed_features else torch.get_num_threads())

    @property
    def preferred_device(self) -> str:
        """A network on precomputed features is too small to benefit from a GPU."""
        return "cpu" if self.encoder.uses_precomputed_features else DEVICE

    @property
    def device(self) -> torch.device:
        return self.log_variance.device

    def make_condition(self, denoiser: Denoiser, noise: str | Noise, observed: Sequence[dict[str, float]]) -> Condition:
        """Encode a configuration on the network's device, with one row for each entry of `observed`."""
        return encode_configuration(self.vocabulary, denoiser, noise, observed).select_rows(slice(None), self.device)

    def get_bounds(self, denoiser: Denoiser) -> tuple[Array, Array]:
        """The lower and upper bounds of the search coordinates, as they were when the denoiser was registered."""
        if denoiser.name not in self.vocabulary.ranges:
            return denoiser.space.lower, denoiser.space.upper
        lower, upper = np.transpose([self.vocabulary.ranges[denoiser.name][name] for name in denoiser.space.names])
        return lower, upper

    def register_denoiser(self, denoiser: Denoiser) -> None:
        """Assign the denoiser a distinct condition. A second solver of the same objective gets a new prior token."""
        vocabulary, prior = self.vocabulary, denoiser.prior
        if denoiser.name in vocabulary.terms:
            return
        self.add_token("data_terms", denoiser.data_term, copy_from="other")
        self.add_token("priors", prior, copy_from="other")
        if [denoiser.data_term, prior] in vocabulary.terms.values():
            prior = f"{prior}/{denoiser.name}"
            self.add_token("priors", prior, copy_from=denoiser.prior)
        for hyperparameter in denoiser.space.hyperparameters:
            self.add_token("roles", hyperparameter.role, copy_from="lam")
        vocabulary.terms[denoiser.name] = [denoiser.data_term, prior]
        bounds = np.transpose([denoiser.space.lower, denoiser.space.upper]).tolist()
        vocabulary.ranges.setdefault(denoiser.name, dict(zip(denoiser.space.names, bounds, strict=True)))

    def get_token_tables(self) -> list[TokenTable]:
        modules = [module for module in self.children() if isinstance(module, TokenModule)]
        return [TokenTable("roles", self.log_variance), *(t for module in modules for t in module.get_token_tables())]

    def add_token(self, kind: str, token: str, copy_from: str) -> None:
        """Append `token` to the vocabulary field `kind`, and initialise its weights from those of `copy_from`."""
        tokens = vars(self.vocabulary)[kind]
        if token in tokens:
            return
        for table_kind, weight, axis in self.get_token_tables():
            if table_kind == kind:
                weight.data = torch.cat([weight.data, weight.data.narrow(axis, tokens.index(copy_from), 1)], axis)
        tokens.append(token)
