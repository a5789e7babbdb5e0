"""The training loop's checkpoint is reused by an identical run, and by no other."""

import pytest
import torch

from tools import muon


class LossCounter:
    """Counts calls to a loss. Its cache key is constant, so the count does not change the checkpoint's name."""

    call_count = 0

    def __cache_key__(self):
        return "counter"


def compute_squared_error(output):
    return (output - 1).square().mean()


def compute_absolute_error(output):
    return (output - 1).abs().mean()


def run_training(cache_directory, seed=0, compute_error=compute_squared_error, step_count=3, **options):
    """Return the trained kernel and the number of steps that ran."""
    torch.manual_seed(seed)
    network, counter = torch.nn.Conv2d(1, 2, 3), LossCounter()

    def compute_loss(step):
        counter.call_count += 1
        return compute_error(network(torch.full((1, 1, 3, 3), step + 1.0)))

    muon.train_with_muon(network, compute_loss, step_count, cache_directory, **{"max_gradient_norm": 1} | options)
    return network.weight, counter.call_count


def test_identical_run_loads_the_checkpoint(tmp_path):
    (first, first_step_count), (second, second_step_count) = run_training(tmp_path), run_training(tmp_path)
    assert (first_step_count, second_step_count) == (3, 0) and torch.equal(first, second)


@pytest.mark.parametrize(
    "change",
    [
        {"compute_error": compute_absolute_error},
        {"seed": 1},
        {"step_count": 4},
        {"learning_rate": 0.02},
        {"max_gradient_norm": 0.5},
    ],
)
def test_changed_code_or_setting_trains_from_the_start(change, tmp_path):
    run_training(tmp_path)
    assert run_training(tmp_path, **change)[1] == change.get("step_count", 3)


def test_changed_optimiser_code_trains_from_the_start(tmp_path, monkeypatch):
    run_training(tmp_path)
    monkeypatch.setattr(muon, "apply_muon_step", lambda kernel, momentum, learning_rate: None)
    assert run_training(tmp_path)[1] == 3
