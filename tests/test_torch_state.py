"""The library neither depends on the caller's torch settings nor changes them."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import hyperdn_lib as hd
from hyperdn_lib.utils.devices import supports_bfloat16

# It runs in a new process, because the networks are built at their first use.
SCRIPT = """
import pickle, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np, torch
import hyperdn_lib as hd

is_changed = sys.argv[1] == "changed"
y = hd.add_noise(np.dstack([np.tri(32) / 2 + 0.2] * 3), "gaussian", 0, sigma=0.06).image
calls = [
    lambda: hd.denoise(y).image,
    lambda: hd.predict(y, "l2-tv")["lam"],
    lambda: hd.predict(y, "diffpir")["lam"],
    lambda: hd.predict(y, "l2-tv-bregman", model="hyperdn")["lam"],
    lambda: hd.solve(y, "diffpir", lam=0.01),
    lambda: hd.solve(y[:12, :12, 0], "dequip", p=0.01, F=1, d=10, T=30),
    lambda: hd.tune(y, "gaussian-blur", "sure", optimiser="gradient").params["width"],
]

def run_call(call):
    with torch.autocast("cpu", enabled=is_changed), torch.inference_mode(is_changed):
        return call()

torch.set_default_dtype(torch.float64 if is_changed else torch.float32)
state = torch.get_rng_state()
results = list(ThreadPoolExecutor(4 if is_changed else 1).map(run_call, calls))
assert torch.equal(state, torch.get_rng_state())
sys.stdout.buffer.write(pickle.dumps(results))
"""


@pytest.mark.slow
def test_results_do_not_depend_on_autocast_dtype_inference_mode_or_threads():
    expected, actual = (
        pickle.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, mode])) for mode in ("default", "changed")
    )
    for expected_value, actual_value in zip(expected, actual, strict=True):
        assert actual_value == pytest.approx(expected_value, abs=1e-5)


def test_denoise_ignores_autocast(crop):
    y = hd.add_noise(crop, "gaussian", 0).image
    with torch.autocast("cpu"):
        actual = hd.denoise(y).image
    assert np.array_equal(actual, hd.denoise(y).image)


@pytest.mark.parametrize("method", ["sure", "r2r", "nr2n"])
def test_tune_result_can_be_pickled(method, crop):
    result = hd.tune(hd.add_noise(crop, "gaussian", 0, sigma=0.1).image, "l2-tv", method, sigma=0.1)
    restored = pickle.loads(pickle.dumps(result))
    assert restored.params == result.params and np.array_equal(restored.image, result.image)


def test_bfloat16_support_is_per_device_and_excludes_emulation(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert supports_bfloat16("cpu") and not supports_bfloat16("cuda")


@pytest.mark.slow
def test_fine_tune_ignores_autocast_dtype_and_gradient_mode(crop):
    labels = hd.make_labels("nlm", dataset="bundled-train", label_count=2, size=32, jobs=1)
    y = hd.add_noise(crop, "gaussian", 0).image
    expected, state = hd.fine_tune(labels, epochs=2).predict(y, "nlm"), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.no_grad():
            assert hd.fine_tune(labels, epochs=2).predict(y, "nlm") == pytest.approx(expected, rel=1e-4)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(state, torch.get_rng_state())
