"""Conversion of the authors' published checkpoint (CC BY-NC 4.0) to a `TrainedModel`."""

from typing import Any

import torch
from torch import Tensor

from hyperdn_lib.data.authors_files import CHECKPOINT, fetch_authors_file
from hyperdn_lib.denoisers import DENOISERS
from hyperdn_lib.predictor.authors_network import AuthorsConvNeXt, AuthorsNetwork
from hyperdn_lib.predictor.conditioning import DEFAULT_VOCABULARY
from hyperdn_lib.predictor.trained_model import TrainedModel
from hyperdn_lib.utils.devices import PrivateGenerator

# The number of labels of each configuration that the checkpoint was trained on, except those with an NLL data term.
LABEL_COUNTS = {
    ("l2-tv-bregman", "gaussian"): 24_344,
    ("l2-tgv-120", "gaussian"): 5000,
    ("huber-tv-admm", "gaussian"): 20_000,
    ("huber-tv-admm", "bw-impulse"): 5000,
    ("huber-tv-admm", "bw-impulse+gaussian"): 5000,
    ("huber-tgv-120", "gaussian"): 5000,
    ("huber-tgv-120", "bw-impulse"): 5000,
    ("huber-tgv-120", "rgb-impulse"): 5000,
    ("huber-tgv-120", "rgb-impulse+gaussian"): 5000,
}
NLL_REASON = "the authors' NLL data term is a different likelihood, so their lam does not apply to this solver"
MODULE_NAMES = {  # in the checkpoint → in AuthorsNetwork, for the modules that need no conversion
    "backbone": "encoder.backbone",
    "stage_projs": "encoder.pools",
    "noise_attribute_encoder": "conditions.noise",
    "observation_meta_encoder": "conditions.metadata",
    "trunk": "trunk",
    "scale_embedding": "head.scale",
    "q_proj": "head.query",
    "slot_proj": "head.key",
    "h_out": "head.shortcut",
    "slot_out": "head.slot_offset",
}
# This library's tokens → the authors'. Unseen priors start from DIFFPIR's row, which pretraining did not update.
DATA_TERMS = {"l2": "L2", "huber": "HUBER", "nll": "NLL", "other": "L2"}
PRIORS = {"tv": "TV", "tgv": "TGV", "colour-tv": "TV", "colour-tgv": "TGV", "diffpir": "DIFFPIR", "other": "DIFFPIR"}
ROLES = {"pad": "pad", "delta": "delta", "lam": "lambda", "gamma": "gamma", "chroma": "beta"}


def get_family(data_term: str, prior: str) -> str:
    """The authors' name for the readout's gain and bias row: the prior, with or without the Huber data term."""
    family = PRIORS[prior]
    return f"{family}_WITH_HUBER_DATA" if data_term == "huber" and family != "DIFFPIR" else family


def convert_state_dict(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """Rename the checkpoint's tensors, and reorder its embedding tables to match the default `Vocabulary`."""
    source, orders, tokens = checkpoint["model_state_dict"], checkpoint["encoding_contract"], DEFAULT_VOCABULARY
    data_terms = [orders["data_term_order"].index(DATA_TERMS[token]) for token in tokens.data_terms]
    priors = [orders["regularizer_order"].index(PRIORS[token]) for token in tokens.priors]
    roles = [orders["param_role_order"].index(ROLES[token]) for token in tokens.roles]
    families = torch.tensor(
        [
            [orders["param_family_order"].index(get_family(data_term, prior)) for prior in tokens.priors]
            for data_term in tokens.data_terms
        ]
    )
    state = {
        "conditions.data_term.weight": source["data_term_embedding.weight"][data_terms],
        "conditions.prior.weight": source["regularizer_embedding.weight"][priors],
        "head.role.weight": source["role_embedding.weight"][roles],
        "head.gain": source["family_gate.weight"][families],
        "head.bias": source["family_bias.weight"][families],
        "log_variance": source["role_log_var"][roles],
    }
    for name, tensor in source.items():
        module, _, parameter = name.partition(".")
        if module in MODULE_NAMES:
            state[f"{MODULE_NAMES[module]}.{parameter}"] = tensor
    return state


def load_authors_model() -> TrainedModel:
    """Load the checkpoint, which is downloaded if it is not under HYPERDN_DATA/authors."""
    checkpoint = torch.load(fetch_authors_file(CHECKPOINT), map_location="cpu", weights_only=True)
    with PrivateGenerator():
        network = AuthorsNetwork(AuthorsConvNeXt())
    network.load_state_dict(convert_state_dict(checkpoint))
    network.vocabulary.terms = {name: [DENOISERS[name].data_term, DENOISERS[name].prior] for name, _ in LABEL_COUNTS}
    notes = {
        "key": CHECKPOINT.sha256,
        "seed": checkpoint["seed"],
        "labels": {f"{name}_{noise}_authors": count for (name, noise), count in LABEL_COUNTS.items()},
        "unsupported_data_terms": {"nll": NLL_REASON},
    }
    return TrainedModel(network.to(network.preferred_device, torch.float32).eval(), list(LABEL_COUNTS), notes)
