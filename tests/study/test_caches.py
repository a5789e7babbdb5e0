"""A Study retrains after any edit that can change a result, but not after an edited comment or docstring."""

from dataclasses import replace
from types import ModuleType

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import DisplayHandle

from hyperdn_lib.predictor import training
from hyperdn_lib.predictor.encoders import Encoder
from hyperdn_lib.study import reuse, sources
from hyperdn_lib.study.study import Study

CELL = '''
import torch
from torch import nn
import hyperdn_lib as hd
from hyperdn_lib.predictor import losses
from hyperdn_lib.predictor.encoders import Encoder
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.training import TrainingConfig

JITTER = 0.01

def add_jitter(batch, times=1):
    return batch + times * JITTER * torch.randn_like(batch)

class CustomEncoder(Encoder):
    """An encoder."""
    width: int
    width, boost = 4, 1.0

    def __init__(self):
        super().__init__()
        self.stack = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.1))

    def prepare(self, y):
        return y.std(axis=(0, 1))

    def augment(self, batch):
        return add_jitter(batch)

    def forward(self, batch):
        """Its features."""
        return self.stack(batch) * (self.boost if self.training else 1)

class Head(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.layer = nn.Linear(hidden, 3)

    def forward(self, h, condition):
        return self.layer(nn.functional.dropout(h, p=0.2, training=self.training))

def make_power_loss(power):
    return lambda *arguments: losses.compute_slot_mse(*arguments) ** power

build_network = lambda: Network(CustomEncoder(), Head, hidden=8)
training_config = TrainingConfig(make_power_loss(1), epochs=2, batch_size=4, validation_count=1, validation_fraction=0)
'''
EDITS = {
    "a layer's argument": ("Dropout(0.1)", "Dropout(0.5)"),
    "a layer's class": ("nn.Dropout(", "nn.AlphaDropout("),
    "a keyword in the head": ("p=0.2", "p=0.9"),
    "a global": ("JITTER = 0.01", "JITTER = 0.5"),
    "a helper's body": ("batch + times", "batch - times"),
    "a helper's default": ("times=1", "times=9"),
    "a class attribute": ("4, 1.0", "4, 3.0"),
    "augment": ("add_jitter(batch)\n", "add_jitter(add_jitter(batch))\n"),
    "prepare": ("y.std(", "y.var("),
    "a closure": ("make_power_loss(1)", "make_power_loss(3)"),
    "the loss": ("losses.compute_slot_mse", "losses.compute_role_weighted_loss"),
    "the configuration": ("batch_size=4", "batch_size=2"),
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study("quick", {"jobs": 1}, tmp_path_factory.mktemp("study"))


def train_from_cell(study, cell):
    """Return the trained weights, and whether they came from the cache."""
    names = {"__name__": "__main__"}
    exec(cell, names)
    label_sets = study.get_labels({sources.make_small_source(study.config, "l2-tv", "gaussian"): 8})
    study.cache.hit_counts.clear()
    (predictor,) = study.train(
        names["build_network"], label_sets, replace(names["training_config"], learning_rate=0.01), 1
    )
    return predictor.network.trunk[1].weight.tolist(), bool(study.cache.hit_counts["predictors"])


@pytest.mark.parametrize("edit", EDITS)
def test_edited_cell_invalidates_training(edit, study):
    before, _ = train_from_cell(study, CELL)
    after, reused = train_from_cell(study, CELL.replace(*EDITS[edit]))
    assert not reused and after != before


def test_edited_comments_and_docstrings_reuse_training(study):
    before, _ = train_from_cell(study, CELL)
    cell = CELL.replace("An encoder.", "CustomEncoder.").replace('"""Its features."""', "# a comment\n")
    assert train_from_cell(study, cell.replace("times=1):", 'times=1):\n    """Words."""')) == (before, True)


def test_patched_library_invalidates_training(study, monkeypatch):
    before, _ = train_from_cell(study, CELL)
    monkeypatch.setattr(training, "compute_learning_rate", lambda progress, training_config: 0.1)
    assert train_from_cell(study, CELL)[0] != before
    monkeypatch.undo()
    monkeypatch.setattr(Encoder, "get_pretrained_layers", lambda self: [list(self.parameters())])
    assert train_from_cell(study, CELL)[0] != before


def test_cell_reports_reuse_in_one_line_and_leaves_no_hook(tmp_path, monkeypatch):
    shell = InteractiveShell(
        user_ns={"Study": Study, "sources": sources, "out": tmp_path}, user_module=ModuleType("cells")
    )
    lines, hooks = {}, {event: len(callbacks) for event, callbacks in shell.events.callbacks.items()}
    monkeypatch.setattr(reuse, "get_ipython", lambda: shell)
    for method in ("display", "update"):
        monkeypatch.setattr(
            DisplayHandle, method, lambda self, data, raw: lines.update({self.display_id: data["text/markdown"]})
        )
    labelling = "_ = study.get_labels({sources.make_small_source(study.config, 'l2-tv', 'gaussian'): 2})\n"
    for cell in ("study = Study('quick', {'jobs': 1}, out)", labelling, labelling, "pass", labelling * 3):
        assert shell.run_cell(cell, store_history=True).success
    assert list(lines.values()) == [f"*Reused, not recomputed (labels: {count}).*" for count in (2, 6)]
    assert {event: len(callbacks) for event, callbacks in shell.events.callbacks.items()} == hooks
