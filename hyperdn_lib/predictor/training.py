"""The training loop that all networks share."""

import itertools
import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from hyperdn_lib.data.splits import make_validation_mask
from hyperdn_lib.predictor.dataset import Batch, LabelDataset
from hyperdn_lib.predictor.losses import Loss, compute_role_weighted_loss
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.utils.devices import supports_bfloat16
from hyperdn_lib.utils.files import write_atomically
from hyperdn_lib.utils.progress import make_progress_bar
from hyperdn_lib.utils.rng import make_rng

Split = list[tuple[LabelDataset, Tensor]]  # each dataset with a subset of its row indices
History = list[dict[str, float]]  # one entry for each validation
StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingConfig:
    """Training hyperparameters. The defaults are those of the paper's joint pretraining (Appendix A)."""

    loss: Loss = compute_role_weighted_loss
    epochs: float = 80
    batch_size: int = 128
    learning_rate: float = 2e-4
    final_learning_rate: float = 1e-6
    layer_decay: float = 0.8  # learning-rate factor from each pretrained layer to the one below it
    weight_decay: float = 1e-5
    warmup_fraction: float = 0.1
    validation_fraction: float = 0.05  # of the photographs, held out to select the checkpoint
    validation_count: int = 80  # how many times to validate and save progress
    draw_count: int = 1  # noise realisations for each label
    mixed_precision: bool = True  # applies to networks on pixels, on hardware with bfloat16


def split_datasets(datasets: Sequence[LabelDataset], validation_fraction: float) -> tuple[Split, Split]:
    """The training and validation rows. All crops of one photograph are in the same split."""
    training: Split = []
    validation: Split = []
    for dataset in datasets:
        labels = dataset.labels
        mask = torch.tensor(make_validation_mask(labels.source.dataset, labels.table["photo"], validation_fraction))
        for split, selected in ((training, ~mask), (validation, mask)):
            if selected.any():
                split.append((dataset, selected.nonzero()[:, 0]))
    if not training:
        raise ValueError(f"validation_fraction={validation_fraction} leaves no training label: lower it or add labels")
    return training, validation


def iterate_batches(training: Split, batch_size: int, seed: int) -> Iterator[tuple[LabelDataset, Tensor]]:
    """Yield single-source batches of row indices indefinitely, reshuffled in each epoch."""
    for epoch in itertools.count():
        rng = make_rng("batches", seed, epoch)
        batches = []
        for dataset, rows in training:
            batches += [(dataset, batch_rows) for batch_rows in rows[rng.permutation(len(rows))].split(batch_size)]
        yield from (batches[index] for index in rng.permutation(len(batches)))


def make_optimiser(network: Network, config: TrainingConfig) -> torch.optim.AdamW:
    """AdamW with one parameter group for the new weights and one for each pretrained layer."""
    layers = network.encoder.get_pretrained_layers()
    pretrained_ids = {id(weight) for layer in layers for weight in layer}
    layers = [[weight for weight in network.parameters() if id(weight) not in pretrained_ids], *layers]
    groups = [{"params": layer, "lr_scale": config.layer_decay**depth} for depth, layer in enumerate(layers)]
    return torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)


def compute_learning_rate(progress: float, config: TrainingConfig) -> float:
    """Linear warm-up followed by cosine decay, for `progress` from 0 to 1."""
    if progress < config.warmup_fraction:
        return config.learning_rate * progress / config.warmup_fraction
    decay = (1 + math.cos(math.pi * (progress - config.warmup_fraction) / (1 - config.warmup_fraction))) / 2
    return config.final_learning_rate + (config.learning_rate - config.final_learning_rate) * decay


def run_training_step(
    network: Network, batch: Batch, optimiser: torch.optim.Optimizer, config: TrainingConfig
) -> Tensor:
    """Update the weights on one batch, and return its loss. The loss stays on the device, so the CPU does not wait."""
    from hyperdn_lib.predictor.cpu_kernels import FastCpuKernels  # numba is slow to import

    is_on_pixels = not network.encoder.uses_precomputed_features
    use_bfloat16 = is_on_pixels and config.mixed_precision and supports_bfloat16(network.device)
    use_cpu_kernels = is_on_pixels and not use_bfloat16 and network.device.type == "cpu"
    with (
        torch.autocast(network.device.type, torch.bfloat16, enabled=use_bfloat16),
        FastCpuKernels() if use_cpu_kernels else nullcontext(),
    ):
        features = network.compute_features(batch.inputs, batch.condition)
    loss = config.loss(network, network.head(features.float(), batch.condition), batch)
    optimiser.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
    optimiser.step()
    return loss.detach()


@torch.no_grad()
def validate_network(network: Network, validation: Split, config: TrainingConfig) -> dict[str, float]:
    """The validation loss and gap in dB. Each is averaged within a source, then over the sources."""
    network.eval()
    totals = np.zeros(2)
    for dataset, rows in validation:
        for batch in map(dataset.make_batch, rows.split(config.batch_size)):
            outputs = network(batch.inputs, batch.condition)
            gap = batch.compute_regret(network.decode_outputs(outputs, batch.denoiser)).mean()
            totals += np.array([float(config.loss(network, outputs, batch)), float(gap)]) * len(batch.rows) / len(rows)
    return dict(zip(("validation_loss", "validation_gap_db"), (totals / len(validation)).tolist(), strict=True))


def train_network(
    network: Network,
    datasets: Sequence[LabelDataset],
    config: TrainingConfig,
    seed: int = 0,
    progress_path: Path | None = None,
) -> History:
    """Train `network` in place, then restore the weights with the lowest validation loss, as the paper does.

    The state is saved to `progress_path` after each validation, and an interrupted run resumes from that file.
    """
    training, validation = split_datasets(datasets, config.validation_fraction)
    network.encoder.calibrate(dataset.inputs[0][rows].cpu().numpy() for dataset, rows in training)
    steps_per_epoch = sum(math.ceil(len(rows) / config.batch_size) for _, rows in training)
    step_count = round(config.epochs * steps_per_epoch)
    # The validations divide training into intervals; interval i runs from step boundaries[i] to boundaries[i + 1].
    boundaries = np.unique(np.linspace(0, step_count, config.validation_count + 1).astype(int)).tolist()
    optimiser = make_optimiser(network, config)
    history, best_state = (
        load_progress(progress_path, network, optimiser) if progress_path and progress_path.exists() else ([], {})
    )
    batches = itertools.islice(iterate_batches(training, config.batch_size, seed), boundaries[len(history)], None)
    description = f"{'resumed training' if history else 'training'}, seed {seed}"
    bar = make_progress_bar(desc=description, initial=boundaries[len(history)], total=step_count, unit="step", delay=2)
    for interval in range(len(history), len(boundaries) - 1):
        torch.manual_seed(int(make_rng("training", seed, interval).integers(2**31)))
        network.train()
        start_time, losses = time.process_time(), []
        for step in range(boundaries[interval], boundaries[interval + 1]):
            for group in optimiser.param_groups:
                group["lr"] = group["lr_scale"] * compute_learning_rate((step + 0.5) / step_count, config)
            dataset, rows = next(batches)
            losses.append(run_training_step(network, dataset.make_batch(rows, training=True), optimiser, config))
            bar.update()
        mean_loss = float(torch.stack(losses).double().mean())  # the only wait for the device in this interval
        if not math.isfinite(mean_loss):
            raise RuntimeError(f"the training loss is non-finite ({mean_loss}) at learning_rate={config.learning_rate}")
        scores = validate_network(network, validation, config) if validation else {}
        if not validation or all(scores["validation_loss"] <= entry["validation_loss"] for entry in history):
            best_state = {name: value.clone() for name, value in network.state_dict().items()}
        epoch, seconds = boundaries[interval + 1] / steps_per_epoch, time.process_time() - start_time
        history.append({"epoch": epoch, "loss": mean_loss, **scores, "seconds": seconds})
        if progress_path and len(history) < len(boundaries) - 1:
            save_progress(progress_path, network, optimiser, history, best_state)
    bar.close()
    network.eval().load_state_dict(best_state)
    network.zero_grad()
    return history


def save_progress(
    path: Path, network: Network, optimiser: torch.optim.Optimizer, history: History, best_state: StateDict
) -> None:
    states = {"current": network.state_dict(), "best": best_state, **optimiser.state_dict()["state"]}
    tensors = {f"{key}/{name}": value.contiguous() for key, state in states.items() for name, value in state.items()}
    with write_atomically(path) as temporary_path:
        save_file(tensors, temporary_path, {"history": json.dumps(history)})


def load_progress(path: Path, network: Network, optimiser: torch.optim.Optimizer) -> tuple[History, StateDict]:
    """Restore `network` and `optimiser` in place from the file that `save_progress` wrote."""
    states: dict[str, Any] = {}
    with safe_open(path, "pt") as file:
        history = json.loads(file.metadata()["history"])
        for tensor_name in file.keys():  # noqa: SIM118 (not a dict)
            key, name = tensor_name.split("/")
            states.setdefault(key, {})[name] = file.get_tensor(tensor_name).clone()
    network.load_state_dict(states.pop("current"))
    best_state = states.pop("best")
    optimiser.load_state_dict(optimiser.state_dict() | {"state": {int(key): state for key, state in states.items()}})
    return history, best_state
