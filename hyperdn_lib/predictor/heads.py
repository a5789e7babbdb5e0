"""Output heads, which map the trunk's features h and the configuration to the padded parameter vector."""

import torch
from torch import Tensor, nn

from hyperdn_lib.predictor.conditioning import (
    DEFAULT_VOCABULARY,
    SCALES,
    SLOT_COUNT,
    Condition,
    TokenModule,
    TokenTable,
)


class SlotReadout(TokenModule):
    """Eq. 3:  p̂ⱼ = g(d, r, j)·sⱼ + b(d, r, j) + aⱼᵀh,  with sⱼ = (Qh)ᵀ(Keⱼ) and eⱼ = role + scale."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.role, self.scale = nn.Embedding(len(DEFAULT_VOCABULARY.roles), 32), nn.Embedding(len(SCALES), 32)
        self.query, self.key = nn.Linear(hidden, 128), nn.Linear(32, 128)
        self.gain = nn.Parameter(
            torch.ones(len(DEFAULT_VOCABULARY.data_terms), len(DEFAULT_VOCABULARY.priors), SLOT_COUNT)
        )
        self.bias = nn.Parameter(torch.zeros_like(self.gain))
        self.shortcut = nn.Linear(hidden, SLOT_COUNT, bias=False)

    def forward(self, h: Tensor, condition: Condition) -> Tensor:
        query = self.query(h) / 128**0.5  # the scaling keeps the initial scores small
        embeddings = self.role(condition.role) + self.scale(condition.scale)
        # qᵀ(Ke + k₀) is evaluated as (Kᵀq)ᵀe + qᵀk₀, which is Eq. 3's (Uh + w)ᵀe plus the key's bias term.
        score = ((query @ self.key.weight)[:, None] * embeddings).sum(-1) + (query @ self.key.bias)[:, None]
        terms = condition.data_term, condition.prior
        return self.gain[terms] * score + self.bias[terms] + self.shortcut(h)

    def get_token_tables(self) -> list[TokenTable]:
        return [
            TokenTable("data_terms", self.gain, axis=0),
            TokenTable("data_terms", self.bias, axis=0),
            TokenTable("priors", self.gain, axis=1),
            TokenTable("priors", self.bias, axis=1),
            TokenTable("roles", self.role.weight),
        ]


class PlainHead(nn.Module):
    """Table 7's plain MLP head: one linear layer, which ignores the slots' roles and scales."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.layer = nn.Linear(hidden, SLOT_COUNT)

    def forward(self, h: Tensor, condition: Condition) -> Tensor:
        return self.layer(h)


class SlotAffine(PlainHead, TokenModule):
    """Table 7's slot-aware affine head: each output has a gain and a bias that depend on its role and scale."""

    def __init__(self, hidden: int) -> None:
        super().__init__(hidden)
        self.role, self.scale = nn.Embedding(len(DEFAULT_VOCABULARY.roles), 32), nn.Embedding(len(SCALES), 32)
        self.affine = nn.Linear(32, 2)
        nn.init.zeros_(self.affine.weight)

    def forward(self, h: Tensor, condition: Condition) -> Tensor:
        gain, bias = self.affine(self.role(condition.role) + self.scale(condition.scale)).unbind(-1)
        return (1 + gain) * self.layer(h) + bias

    def get_token_tables(self) -> list[TokenTable]:
        return [TokenTable("roles", self.role.weight)]
