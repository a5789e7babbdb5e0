from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.interpolate import CubicSpline

from hyperdn_lib.denoisers import get_denoiser
from hyperdn_lib.noise.models import get_noise
from hyperdn_lib.predictor.conditioning import Vocabulary, encode_configuration, encode_noise
from hyperdn_lib.predictor.dataset import LabelDataset
from hyperdn_lib.predictor.encoders import ConvNeXt
from hyperdn_lib.predictor.heads import PlainHead, SlotAffine, SlotReadout
from hyperdn_lib.predictor.losses import compute_role_weighted_loss, compute_slot_mse
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.training import (
    TrainingConfig,
    compute_learning_rate,
    make_optimiser,
    split_datasets,
    train_network,
)
from hyperdn_lib.predictor_plus.encoders import GaussianEncoder, ImpulseEncoder, StatisticsEncoder
from hyperdn_lib.predictor_plus.losses import compute_curve_loss, compute_regret_loss
from hyperdn_lib.predictor_plus.network import CurveReadout, PlusNetwork
from hyperdn_lib.search.labelling import label_source
from hyperdn_lib.search.labels import LabelSet, Source, pack_surface
from hyperdn_lib.study.sources import UNIFORM_HUBER_TV
from hyperdn_lib.utils.cache import Cache


@pytest.fixture(scope="module")
def l2_labels(tmp_path_factory):
    source = Source("l2-tv", "gaussian", "bundled-train", 32)
    return label_source(source, 150, Cache(tmp_path_factory.mktemp("cache")), jobs=1)


@pytest.fixture(scope="module")
def huber_labels(tmp_path_factory):
    source = Source("huber-tv", "bw-impulse", "bundled-train", 32)
    return label_source(source, 10, Cache(tmp_path_factory.mktemp("cache")), jobs=1)


def build_plus_network():
    torch.manual_seed(0)
    return PlusNetwork(StatisticsEncoder(32), hidden=32, dropout=0.1)


def test_slot_readout_matches_equation_3():
    head, h = SlotReadout(16), torch.randn(1, 16)
    torch.nn.init.normal_(head.gain), torch.nn.init.normal_(head.bias)
    condition = encode_configuration(Vocabulary(), get_denoiser("huber-tgv"), "gaussian", [{}])
    for slot in range(3):
        key = head.key(head.role.weight[condition.role[0, slot]] + head.scale.weight[condition.scale[0, slot]])
        score = head.query(h[0]) @ key / 128**0.5
        expected = head.gain[1, 1, slot] * score + head.bias[1, 1, slot] + head.shortcut.weight[slot] @ h[0]
        assert head(h, condition)[0, slot].item() == pytest.approx(expected.item(), abs=1e-5)


def test_noise_code_matches_paper():
    assert encode_noise(get_noise("bw-impulse+gaussian")) == [0, 1, 0, 1, 1, 0]
    assert encode_noise(get_noise("rgb-impulse+gaussian")) == [0, 1, 0, 1, 0, 1]
    assert encode_noise(get_noise("poisson-gaussian")) == [0, 1, 1, 0, 0, 0]
    assert encode_noise(get_noise("camera")) == [1, 0, 0, 0, 0, 0]


def test_backbone_parameter_count_matches_paper():
    backbone = ConvNeXt("convnextv2_base.fcmae_ft_in22k_in1k").backbone
    assert sum(weight.numel() for weight in backbone.parameters()) == pytest.approx(2.18e6, rel=0.005)


@pytest.mark.parametrize("head", [SlotReadout, SlotAffine, PlainHead])
def test_new_token_starts_as_copy_in_every_table(head):
    network, denoiser = Network(StatisticsEncoder(8), head, hidden=8).eval(), get_denoiser("l2-tv")
    inputs, condition = (
        torch.rand(1, network.encoder.layer.in_features),
        network.make_condition(denoiser, "gaussian", [{}]),
    )
    for kind, copy_from in (("data_terms", "l2"), ("priors", "tv"), ("roles", "lam")):
        network.add_token(kind, "new", copy_from)
    new_condition = condition._replace(
        data_term=torch.tensor([4]), prior=torch.tensor([6]), role=torch.tensor([[0, 5, 0]])
    )
    assert torch.equal(network(inputs, new_condition), network(inputs, condition))
    assert len(network.log_variance) == 6


def test_losses_match_equations_4_and_5_and_ignore_padding(huber_labels):
    network, table = Network(StatisticsEncoder(8), hidden=8), huber_labels.table
    batch = LabelDataset(huber_labels, network).make_batch(torch.arange(10))
    network.log_variance.data = torch.tensor([9.0, 0.5, -1.0, 9.0, 9.0])
    outputs = torch.tensor([[-1.0, -2.0, 1e6]] * 10)
    delta_mse = ((-1 - np.log10(table["best_delta"])) ** 2).mean()
    lam_mse = ((-2 - np.log10(table["best_lam"])) ** 2).mean()
    assert compute_slot_mse(network, outputs, batch).item() == pytest.approx((delta_mse + lam_mse) / 2, rel=1e-4)
    expected = (np.exp(-0.5) * delta_mse + 0.5 + np.exp(1) * lam_mse - 1) / 4
    assert compute_role_weighted_loss(network, outputs, batch).item() == pytest.approx(expected, rel=1e-4)


def test_regret_follows_surface_and_is_zero_at_label(l2_labels):
    dataset, rows, surfaces = LabelDataset(l2_labels, build_plus_network()), torch.arange(20), l2_labels.surfaces[:20]
    spline = CubicSpline(l2_labels.source.resolved_denoiser.space.axes[0], surfaces, axis=1, bc_type="natural")
    values = dataset.surfaces.interpolate_values(rows, torch.full((20, 1), -1.234))
    assert values.numpy() == pytest.approx(spline(-1.234) - surfaces.max(axis=1), abs=1e-3)
    assert dataset.surfaces.compute_regret(rows, dataset.best_points[:20]).numpy() == pytest.approx(0, abs=1e-3)


def test_learning_rate_decays_by_layer_and_follows_schedule():
    network, config = Network(ConvNeXt("convnext_atto")), TrainingConfig()
    groups = make_optimiser(network, config).param_groups
    assert [group["lr_scale"] for group in groups] == pytest.approx([1, 0.8, 0.64, 0.512])
    assert groups[-1]["params"][0] is network.encoder.backbone.stem_0.weight
    assert sum(len(group["params"]) for group in groups) == len(list(network.parameters()))
    rates = [compute_learning_rate(progress, config) for progress in (0.05, 0.1, 1)]
    assert rates == pytest.approx([1e-4, 2e-4, 1e-6])


def test_encoder_accepts_other_timm_backbones_and_stages():
    assert ConvNeXt("resnet10t", stages=(1,))(torch.rand(2, 3, 40, 56)).shape == (2, 130)


def test_training_and_validation_photographs_are_disjoint(l2_labels, huber_labels):
    splits = split_datasets([LabelDataset(labels, build_plus_network()) for labels in (l2_labels, huber_labels)], 0.2)
    training, validation = (
        {dataset.labels.rows[row]["photo"] for dataset, rows in split for row in rows} for split in splits
    )
    assert training and validation and not training & validation


def test_training_reduces_validation_gap(l2_labels):
    network = build_plus_network()
    config = TrainingConfig(compute_regret_loss, 60, 32, 5e-3, validation_fraction=0.2, validation_count=20)
    with network.limit_threads():
        history = train_network(network, [LabelDataset(l2_labels, network)], config)
    assert min(entry["validation_gap_db"] for entry in history) < min(1, history[0]["validation_gap_db"] / 3)


def test_curve_readout_learns_peak_of_known_surfaces(huber_labels):
    axes = UNIFORM_HUBER_TV.space.axes
    psnr = np.tile(40 - 30 * (axes[1] - 0.23) ** 2, len(axes[0]))
    source = replace(huber_labels.source, denoiser=UNIFORM_HUBER_TV)
    torch.manual_seed(0)
    network = PlusNetwork(ImpulseEncoder(16), CurveReadout, hidden=16)
    dataset = LabelDataset(LabelSet(source, huber_labels.table.assign(surface=[pack_surface(psnr)] * 10)), network)
    config = TrainingConfig(compute_curve_loss, 600, 10, 1e-2, validation_fraction=0, validation_count=1)
    with network.limit_threads():
        train_network(network, [dataset], config)
    batch = dataset.make_batch(torch.arange(10))
    predicted = network.decode_outputs(network(batch.inputs, batch.condition), UNIFORM_HUBER_TV)[:, 1]
    assert predicted.tolist() == pytest.approx([0.23] * 10, abs=0.015)


def test_whitening_decorrelates_inputs_and_is_calibrated_once():
    encoder, rng = GaussianEncoder(8), np.random.default_rng(0)
    feature_count = len(encoder.centre)
    sample = 5 + 30 * rng.standard_normal((2000, feature_count)) + 100 * rng.standard_normal((2000, 1))
    encoder.calibrate([sample[:1000], sample[1000:]])
    encoder.calibrate([2 * sample])
    whitened = (sample - encoder.centre.numpy()) @ encoder.whitening.numpy()
    assert np.abs(whitened.mean(axis=0)).max() < 1e-4
    assert np.abs(np.cov(whitened.T) - np.eye(feature_count)).max() < 0.01


def test_resumed_training_gives_identical_weights(l2_labels, huber_labels, tmp_path):
    loss_calls = []

    def compute_loss_and_interrupt(*arguments):
        loss_calls.append(1)
        if len(loss_calls) == 20:
            raise KeyboardInterrupt
        return compute_slot_mse(*arguments)

    def run_training(progress_path):
        network = build_plus_network()
        datasets = [LabelDataset(labels, network, draw_count=2) for labels in (l2_labels, huber_labels)]
        config = TrainingConfig(
            compute_loss_and_interrupt, 4, 32, validation_fraction=0.2, validation_count=4, draw_count=2
        )
        train_network(network, datasets, config, progress_path=progress_path)
        return network.state_dict()

    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path / "progress")
    resumed, call_count_after_resume = run_training(tmp_path / "progress"), len(loss_calls)
    torch.testing.assert_close(resumed, run_training(None), rtol=0, atol=0)
    assert call_count_after_resume - 20 < len(loss_calls) - call_count_after_resume


def test_augmentation_produces_all_eight_symmetries():
    torch.manual_seed(0)
    image, encoder = torch.arange(4.0).reshape(1, 1, 2, 2), StatisticsEncoder(8)
    assert len({tuple(encoder.augment(image).flatten().tolist()) for _ in range(100)}) == 8


def test_batch_pairs_each_image_with_its_label(huber_labels):
    network, rows = build_plus_network(), torch.tensor([7, 2, 9])
    batch = LabelDataset(huber_labels, network).make_batch(rows)
    for row, inputs, best_point in zip(rows.tolist(), batch.inputs, batch.best_points, strict=True):
        assert inputs.numpy() == pytest.approx(network.encoder.prepare(huber_labels.make_sample(row)[1].image))
        label = huber_labels.rows[row]
        expected = [label["best_delta"] / label["best_lam"], label["best_lam"]]
        assert (10**best_point).tolist() == pytest.approx(expected, rel=1e-4)


def test_two_solvers_of_one_objective_get_distinct_conditions():
    network, solvers = Network(ConvNeXt("convnext_atto")), [get_denoiser("l2-tv"), get_denoiser("l2-tv-bregman")]
    for solver in solvers:
        network.register_denoiser(solver)
    first, second = (network.make_condition(solver, "gaussian", [{}]) for solver in solvers)
    assert first.prior != second.prior and first.data_term == second.data_term
