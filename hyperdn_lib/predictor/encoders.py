"""Image encoders: the base class, and the paper's truncated ConvNeXt."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from hyperdn_lib.image.conversion import Array, select_colour_channels, to_float32
from hyperdn_lib.predictor.frozen_features import FeatureCache
from hyperdn_lib.utils.devices import get_constant
from hyperdn_lib.utils.files import WEIGHTS_DIRECTORY

# The package includes stages 0 and 1 of this backbone's ImageNet weights (Ross Wightman, Apache-2.0).
BUNDLED_BACKBONE = "convnext_atto.d2_in1k"
BUNDLED_BACKBONE_PATH = WEIGHTS_DIRECTORY / "convnext-atto-imagenet.safetensors"
IMAGENET_MEAN_STD = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]


class Encoder(nn.Module):
    """Maps noisy images to `width` features. Subclasses implement `forward`; the other methods have defaults."""

    width: int
    uses_precomputed_features = False  # whether `prepare` does most of the computation, and `forward` is small
    is_residual = False  # whether a skip connection adds these features to the trunk's output

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options  # the constructor's arguments, stored in predictor files

    def prepare(self, y: Array) -> Array:
        """Preprocess one image, without trainable weights. The default is 3×H×W pixels, padded to at least 32×32."""
        image = select_colour_channels(to_float32(y))
        image = np.pad(image, [(0, max(32 - length, 0)) for length in image.shape[:2]] + [(0, 0)], mode="wrap")
        return np.moveaxis(image.repeat(3 // image.shape[2], axis=2), -1, 0)

    def prepare_batch(self, images: Sequence[Array]) -> Sequence[Array]:
        """`prepare` for each image."""
        return [self.prepare(y) for y in images]

    def augment(self, batch: Tensor) -> Tensor:
        """Apply a random flip and a random multiple of a 90° rotation. Feature vectors are returned unchanged."""
        if batch.ndim < 4:
            return batch
        flip, rotation_count = divmod(int(torch.randint(8, ())), 4)
        return (batch.flip(-1) if flip else batch).rot90(rotation_count, (-2, -1))

    def calibrate(self, prepared: Iterable[Array]) -> None:
        """Fit any input normalisation to the prepared training images. Called once before training."""

    def supports_image(self, y: Array) -> bool:
        """Whether `y` meets this encoder's assumptions. If it does not, a predictor uses its next candidate model."""
        return True

    def get_pretrained_layers(self) -> list[list[nn.Parameter]]:
        """Pretrained parameters grouped by layer, last layer first, for layer-wise learning-rate decay."""
        return []

    @contextmanager
    def cache_frozen_features(self) -> Iterator[None]:
        """Within the block, the encoder may reuse what its frozen layers computed for an equal image."""
        yield


class ConvNeXt(Encoder):
    """The first stages of a timm backbone, each pooled to 128 features, followed by log H and log W (Section 2.2)."""

    feature_cache: FeatureCache | None = None

    def __init__(self, name: str, stages: Sequence[int] = (0, 1), pretrained: bool = False) -> None:
        import timm

        super().__init__(name=name, stages=list(stages))
        if not timm.is_model(name):
            raise ValueError(f"timm has no model named {name!r}")
        is_bundled = pretrained and name == BUNDLED_BACKBONE and max(stages) <= 1
        download = pretrained and not is_bundled
        self.backbone: Any = timm.create_model(name, download, features_only=True, out_indices=tuple(stages))
        if is_bundled:
            weights = load_file(BUNDLED_BACKBONE_PATH)
            self.backbone.load_state_dict({key: weights[key] for key in self.backbone.state_dict()})
        for layer in self.backbone.modules():
            if isinstance(layer, nn.LayerNorm):
                layer.register_forward_pre_hook(cast_to_float32)
        self.pools = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channel_count, 128, 1), nn.GroupNorm(32, 128), nn.GELU())
            for channel_count in self.backbone.feature_info.channels()  # type: ignore[union-attr, operator]
        )
        self.width = 128 * len(stages) + 2

    def forward(self, batch: Tensor) -> Tensor:
        stages = self.feature_cache(batch) if self.feature_cache else extract_stage_features(self, batch)
        pooled = []
        for pool, features in zip(self.pools, stages, strict=True):
            projected = pool(features.contiguous())  # on a CPU, GroupNorm is much slower in channels-last layout
            pooled.append(projected.sum((2, 3)) / projected[0, 0].numel())
        log_size = [batch.new_full((len(batch), 1), math.log(length)) for length in batch.shape[2:]]
        return torch.cat([*pooled, *log_size], dim=1)

    def get_pretrained_layers(self) -> list[list[nn.Parameter]]:
        layers: dict[str, list[nn.Parameter]] = {}
        for name, weight in self.backbone.named_parameters():
            layers.setdefault("stem" if name.startswith("stem") else name.split(".")[0], []).append(weight)
        return list(layers.values())[::-1]

    @contextmanager
    def cache_frozen_features(self) -> Iterator[None]:
        is_frozen_on_cpu = all(weight.is_cpu and not weight.requires_grad for weight in self.backbone.parameters())
        depends_on_batch = any(isinstance(layer, nn.BatchNorm2d) for layer in self.backbone.modules())
        if is_frozen_on_cpu and not depends_on_batch:
            self.feature_cache = FeatureCache(partial(extract_stage_features, self))
        try:
            yield
        finally:
            self.feature_cache = None


def cast_to_float32(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """A forward pre-hook that keeps LayerNorm in float32 under CPU autocast, as CUDA autocast does."""
    return inputs[0].float()


def extract_stage_features(encoder: ConvNeXt, batch: Tensor) -> list[Tensor]:
    """The feature maps of each backbone stage, before pooling."""
    mean, std = get_constant(IMAGENET_MEAN_STD, batch)[..., None, None]
    return encoder.backbone(((batch - mean) / std).contiguous(memory_format=torch.channels_last))
