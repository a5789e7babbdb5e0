"""A cache of a frozen backbone's feature maps, which fine-tuning would otherwise recompute in every epoch."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

MAX_BYTE_COUNT = 2**30


class FeatureCache:
    """Calls `extract_features` once for each distinct image, as long as the results fit in `MAX_BYTE_COUNT` bytes.

    `extract_features` maps a batch of CPU images to one batch of feature maps for each stage.
    """

    def __init__(self, extract_features: Callable[[Tensor], list[Tensor]]) -> None:
        self.extract_features, self.byte_count = extract_features, 0
        self.features: dict[tuple, list[Tensor]] = {}

    def __call__(self, batch: Tensor) -> list[Tensor]:
        keys = [(image.shape, hashlib.sha1(image.contiguous().numpy()).digest()) for image in batch]
        features = {key: self.features[key] for key in keys if key in self.features}
        if missing_indices := [index for index, key in enumerate(keys) if key not in features]:
            stages = self.extract_features(batch[missing_indices])
            for row, index in enumerate(missing_indices):
                features[keys[index]] = [stage[row].contiguous() for stage in stages]
            self.byte_count += sum(stage.nbytes for stage in stages)
            if self.byte_count <= MAX_BYTE_COUNT:
                self.features |= features
        return [torch.stack(stage) for stage in zip(*(features[key] for key in keys), strict=True)]
