"""New data terms, priors and black-box denoisers can be labelled, trained on and predicted without library edits."""

import numpy as np
import pytest
import torch
from scipy import fft, ndimage

import hyperdn_lib as hd
from hyperdn_lib.denoisers.search_space import Hyperparameter
from hyperdn_lib.predictor.training import TrainingConfig
from hyperdn_lib.predictor_plus.encoders import StatisticsEncoder
from hyperdn_lib.predictor_plus.losses import compute_regret_loss
from hyperdn_lib.predictor_plus.network import PlusNetwork
from hyperdn_lib.search.labels import Source
from hyperdn_lib.study.study import Study


def solve_anscombe_tv(y, lam, gain, read_noise):
    transformed = np.sqrt(np.maximum(y, 0) + 3 / 8 * gain)
    return hd.solve(transformed, "l2-tv", lam=lam) ** 2 - gain / 8


def solve_tikhonov(y, alpha):
    row_spectrum, column_spectrum = (2 - 2 * np.cos(np.pi * np.arange(length) / length) for length in y.shape[:2])
    response = 1 + alpha * np.add.outer(row_spectrum, column_spectrum)[..., None]
    return fft.idctn(fft.dctn(y, axes=(0, 1)) / response, axes=(0, 1))


def blend_with_blur(y, width, input_weight):
    return input_weight * y + (1 - input_weight) * ndimage.gaussian_filter(y, width, axes=(0, 1))


ALPHA = Hyperparameter("alpha", (0.01, 0.05, 0.2, 1, 5, 25), role="quadratic_weight")
NOISE_BY_DENOISER = {
    hd.Denoiser(solve_anscombe_tv, terms=("anscombe", "tv"), needs_gain=True, lam=(0.005, 1)): "poisson",
    hd.Denoiser(solve_tikhonov, ALPHA, terms=("l2", "h1")): "gaussian",
    hd.Denoiser(blend_with_blur, width=(0.3, 4), input_weight=(0, 1, "linear")): "gaussian",
    hd.Denoiser(lambda y, k: blend_with_blur(y, 1 / k, 0), name="inverse", k=(0.2, 5)): "gaussian",
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study("quick", {"jobs": 1}, tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="module")
def label_sets(study):
    return study.get_labels({Source(*pair, "bundled-train", 32): 40 for pair in NOISE_BY_DENOISER.items()})


@pytest.fixture(scope="module")
def predictor(study, label_sets):
    config = TrainingConfig(compute_regret_loss, 60, 20, 5e-3, validation_fraction=0, validation_count=1)
    return study.train(lambda: PlusNetwork(StatisticsEncoder(32), hidden=32), label_sets, config, 1)[0]


def test_predictor_halves_gap_of_constant_parameters(predictor, label_sets):
    for labels in label_sets:
        denoiser, gaps = labels.source.resolved_denoiser, []
        for index in range(15):
            x, noisy = labels.make_sample(index)
            predicted = predictor.predict(noisy.image, denoiser, labels.source.noise, **noisy.observed)
            constant = denoiser.space.decode_point(labels.points.mean(axis=0)) | noisy.observed
            scores = [hd.psnr(hd.solve(noisy.image, denoiser, **params), x) for params in (predicted, constant)]
            gaps.append(labels.rows[index]["psnr"] - np.array(scores))
        predicted_gap, constant_gap = np.mean(gaps, axis=0)
        assert predicted_gap < constant_gap / 2, denoiser.name


def test_conditions_are_distinct_and_preserved_by_saving(predictor, tmp_path, crop):
    predictor.save(tmp_path / "predictor")
    loaded = hd.Predictor.load(tmp_path / "predictor")
    conditions = [loaded.network.make_condition(denoiser, "gaussian", [{}]) for denoiser in NOISE_BY_DENOISER]
    assert torch.pdist(torch.cat([loaded.network.conditions(condition) for condition in conditions])).min() > 0.01
    for denoiser, noise in NOISE_BY_DENOISER.items():
        assert loaded.predict(crop, denoiser, noise) == predictor.predict(crop, denoiser, noise)
