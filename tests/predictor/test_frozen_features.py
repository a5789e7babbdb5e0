"""Caching a frozen backbone's features changes the cost of training, and not its result."""

from contextlib import nullcontext

import pytest
import torch

from hyperdn_lib.predictor import frozen_features
from hyperdn_lib.predictor.dataset import LabelDataset
from hyperdn_lib.predictor.encoders import BUNDLED_BACKBONE, ConvNeXt
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.training import TrainingConfig, train_network
from hyperdn_lib.search.labelling import label_source
from hyperdn_lib.search.labels import Source
from hyperdn_lib.utils.cache import Cache


def test_training_gives_the_same_loss_with_each_image_extracted_once(tmp_path):
    labels = label_source(Source("l2-tv", "gaussian", "bundled-train", 32), 3, Cache(tmp_path), jobs=1)
    config = TrainingConfig(epochs=20, batch_size=2, validation_fraction=0, validation_count=1, mixed_precision=False)

    def train(use_cache):
        torch.manual_seed(0)
        network, batch_sizes = Network(ConvNeXt(BUNDLED_BACKBONE, pretrained=True)), []
        network.encoder.backbone.requires_grad_(False)
        network.encoder.backbone.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
        with network.encoder.cache_frozen_features() if use_cache else nullcontext():
            (entry,) = train_network(network, [LabelDataset(labels, network)], config)
        assert network.encoder.feature_cache is None
        return entry["loss"], sum(batch_sizes)

    (expected_loss, uncached_count), (loss, cached_count) = train(False), train(True)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert uncached_count == 3 * 20 and cached_count <= 3 * 8  # an image has 8 flips and rotations


@pytest.mark.parametrize(("name", "is_trainable"), [(BUNDLED_BACKBONE, True), ("resnet10t", False)])
def test_backbone_that_trains_or_has_batch_norm_is_not_cached(name, is_trainable):
    encoder = ConvNeXt(name)
    encoder.backbone.requires_grad_(is_trainable)
    with encoder.cache_frozen_features():
        assert encoder.feature_cache is None


def test_full_cache_stops_growing_and_stays_correct(monkeypatch):
    images = torch.rand(6, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(frozen_features, "MAX_BYTE_COUNT", images[:2].nbytes)
    cache = frozen_features.FeatureCache(lambda batch: [2 * batch])
    for rows in ([0, 1], [1, 2, 3], [5, 0, 5, 2]):
        assert torch.equal(cache(images[rows])[0], 2 * images[rows])
    assert len(cache.features) == 2
