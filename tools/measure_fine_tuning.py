"""Measures the figures of `hd.fine_tune` in docs/interface.md: `python -m tools.measure_fine_tuning`."""

import time
from dataclasses import replace

import numpy as np

import hyperdn_lib as hd
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.inference.predictor import load_pretrained


def add_speckle(x: Array, rng: np.random.Generator, looks: float) -> Array:
    return x * rng.gamma(looks, 1 / looks, x.shape)


def solve_log_tv(y: Array, lam: float) -> Array:
    """TV on log(y + 0.02), with a gain that restores the mean, which the logarithm biases."""
    shifted = np.maximum(y, 0) + 0.02
    u = np.exp(hd.solve(np.log(shifted), "l2-tv", lam=lam))
    return u * (shifted.mean() / u.mean()) - 0.02


SPECKLE, LOG_TV = hd.Noise(add_speckle, looks=(1, 100)), hd.Denoiser(solve_log_tv, lam=(0.005, 5))
EARLIER_CONFIGURATIONS = [("l2-tv-bregman", "gaussian"), ("l2-tgv-120", "gaussian"), ("huber-tv-admm", "bw-impulse")]


def main() -> None:
    start_time = time.process_time()
    training = hd.make_labels(LOG_TV, SPECKLE, dataset="bsds500", label_count=100, jobs=1)
    labelled_time = time.process_time()
    predictor = hd.fine_tune(training)
    print(
        f"core-seconds: {labelled_time - start_time:.0f} to label, {time.process_time() - labelled_time:.0f} to train"
    )
    tests = hd.make_labels(LOG_TV, SPECKLE, dataset="bsds500-val", label_count=100, jobs=1)
    print(hd.evaluate(predictor, tests, jobs=1).to_string())
    # The fine-tuned network alone, made to predict for the earlier configurations, shows what it has forgotten.
    network_alone = hd.Predictor([replace(load_pretrained("hyperdn").models[0], network=predictor.models[-1].network)])
    earlier = [hd.make_labels(*pair, dataset="bsds500-val", label_count=24, jobs=1) for pair in EARLIER_CONFIGURATIONS]
    methods = {"before": "hyperdn", "after": predictor, "fine-tuned network alone": network_alone}
    print(hd.evaluate(methods, earlier, jobs=1).to_string())


if __name__ == "__main__":
    main()
