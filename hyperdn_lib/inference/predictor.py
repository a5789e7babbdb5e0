"""The `Predictor`: trained models, the table that selects among them, and adapters for additional denoisers."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from hyperdn_lib.denoisers import DENOISERS, PAPER_SOLVERS, get_denoiser
from hyperdn_lib.denoisers.base import Denoiser, Params, validate_camera
from hyperdn_lib.image.axes import ChannelAxis
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.frames import iterate_frames
from hyperdn_lib.image.intensity import UNIT_RANGE
from hyperdn_lib.image.regions import extract_noisy_region
from hyperdn_lib.inference.adapter import Adapter, refine_features
from hyperdn_lib.inference.noise_limits import get_paper_noise_limits, warn_if_outside_limits
from hyperdn_lib.inference.serialisation import read_predictor, write_predictor
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.noise.estimation import estimate_gain, estimate_sigma
from hyperdn_lib.noise.models import GAUSSIAN, NOISES, get_noise, restore_noise
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.trained_model import TrainedModel
from hyperdn_lib.predictor_plus.features import compute_contrasts
from hyperdn_lib.utils.devices import use_full_precision
from hyperdn_lib.utils.files import WEIGHTS_DIRECTORY

PRETRAINED_PATHS = {
    "hyperdn+": WEIGHTS_DIRECTORY / "hyperdn-plus.safetensors",
    "hyperdn": WEIGHTS_DIRECTORY / "hyperdn.safetensors",
}
ANY_NOISE = "*"
BATCH_PIXEL_COUNT, MAX_BATCH_SIZE = 2**17, 64  # larger batches of frames exceed the CPU cache


@dataclass(frozen=True)
class Predictor:
    """Predicts denoiser parameters. `hd.adapt`, `Predictor.load` and the study's training return one.

    Attributes
    ----------
    models : list of TrainedModel
        The general model, followed by specialists, which take precedence on the configurations they were trained on,
        and by the models that `hd.fine_tune` has added.
    adapters : dict of str to Adapter
        The denoisers that `hd.adapt` has added.

    Examples
    --------
    >>> sorted(Predictor.load(PRETRAINED_PATHS["hyperdn+"]).predict(np.tri(32), "l2-tgv"))
    ['gamma', 'lam']
    """

    models: list[TrainedModel]
    adapters: dict[str, Adapter] = field(default_factory=dict)

    @property
    def network(self) -> Network:
        """The general model's network."""
        return self.models[0].network

    @property
    def notes(self) -> dict[str, Any]:
        """The general model's training metadata."""
        return self.models[0].notes

    @property
    def configurations(self) -> list[tuple[str, str]]:
        """The (denoiser, noise) pairs that any of the models was trained on."""
        return [configuration for model in self.models for configuration in model.known]

    @cached_property
    def noises(self) -> dict[str, Noise]:
        """The noises of the models and then of the adapters, by their keys."""
        keys = [key for _, key in self.configurations] + [get_adapter_noise_key(key) for key in self.adapters]
        return {key: restore_noise(key) for key in keys}

    def resolve_noise(self, noise: str | Noise) -> Noise:
        """Like `get_noise`, but a user's noise that this predictor supports can also be given by its key."""
        return self.noises[noise] if noise in self.noises else get_noise(noise)  # type: ignore[index]

    @property
    def trust(self) -> dict[str, Any] | None:
        """The leave-one-out `gap` to the oracle and a constant's `constant_gap`, for the most recent adapter.

        If the oracle is unknown, both are NaN, and `reason` explains why.
        """
        trust = list(self.adapters.values())[-1].trust if self.adapters else None
        return trust and {"gap": np.nan, "constant_gap": np.nan} | trust

    @cached_property
    def model_table(self) -> dict[tuple[str, str], list[TrainedModel]]:
        """Maps (denoiser, noise) to its specialists in order, and (denoiser, ANY_NOISE) to the fallback model."""
        general, *specialists = [model for model in self.models if "fine_tuned_for" not in model.notes] or self.models
        table = {(name, ANY_NOISE): [model] for model in (*specialists, general) for name, _ in model.known}
        configurations = [key for model in (general, *specialists) for key in model.known]
        return table | {key: [model for model in specialists if key in model.known] for key in configurations}

    def predict(
        self,
        y: ArrayLike,
        denoiser: str | Denoiser,
        noise: str | Noise = "gaussian",
        gain: float | None = None,
        read_noise: float | None = None,
        *,
        channel_axis: ChannelAxis = "auto",
    ) -> dict[str, Any]:
        """Predict parameters for `hd.solve`. The arguments and the result are those of `hd.predict`."""
        denoiser = get_denoiser(denoiser)
        stack, results = denoiser.make_stack(y, channel_axis), []
        noise = self.resolve_noise(noise)
        camera = {name: value for name, value in (("gain", gain), ("read_noise", read_noise)) if value is not None}
        # A user's noise may depend on the brightness, as speckle does, and its network was trained with black at 0.
        is_black_fixed = denoiser.needs_gain or not (noise.is_built_in or self.find_adapter(denoiser, noise))
        frames = iterate_frames(stack, noise=noise, allow_offset=not is_black_fixed)
        batch_size = max(BATCH_PIXEL_COUNT // math.prod(stack.frames[0].shape[:2]), 1)
        for batch in batched(frames, min(batch_size, MAX_BATCH_SIZE), strict=False):
            ranges, images = [frame.intensity_range for frame in batch], [frame.noisy_region for frame in batch]
            images = [y if scale == UNIT_RANGE else scale.normalise(y) for y, scale in zip(images, ranges, strict=True)]
            cameras = [denoiser.rescale_params(camera, 1 / scale.span) for scale in ranges]
            for params, scale in zip(self.predict_batch(images, denoiser, noise, cameras), ranges, strict=True):
                results.append(denoiser.denormalise_params(params, scale) | (camera if denoiser.needs_gain else {}))
        return stack.gather_params(results)

    def predict_normalised(
        self,
        y: Array,
        denoiser: Denoiser,
        noise: str | Noise,
        gain: float | None = None,
        read_noise: float | None = None,
    ) -> Params:
        """Predict parameters for one grey or RGB image on 0–1 that has no noise-free regions."""
        camera = {"gain": gain, "read_noise": read_noise}
        return self.predict_batch([y], denoiser, self.resolve_noise(noise), [camera])[0]

    def predict_batch(
        self, images: Sequence[Array], denoiser: Denoiser, noise: Noise, cameras: Sequence[Params]
    ) -> list[Params]:
        """`predict_normalised` for several images. `cameras` holds any known `gain` and `read_noise` of each."""
        if adapter := self.find_adapter(denoiser, noise):
            return [self.apply_adapter(adapter, y, denoiser, noise) for y in images]
        if message := self.check_supported(denoiser, noise):
            raise ValueError(message)
        observed = [
            resolve_camera_levels(y, noise, camera.get("gain"), camera.get("read_noise")) if denoiser.needs_gain else {}
            for y, camera in zip(images, cameras, strict=True)
        ]
        fine_tuned = self.find_fine_tuned_model(denoiser, noise)
        models = [fine_tuned or self.select_model(denoiser.name, noise, y) for y in images]
        groups = defaultdict(list)  # each is one forward pass
        for index, y in enumerate(images):
            groups[id(models[index]), y.shape].append(index)
        points = np.empty((len(images), len(denoiser.space.names)))
        for indices in groups.values():
            model, group = models[indices[0]], [images[index] for index in indices]
            if limits := model.notes.get("noise_limits", {}).get(noise.key):
                warn_if_outside_limits(group, noise, limits)
            points[indices] = model.predict_images(group, denoiser, noise, [observed[index] for index in indices])
        return [denoiser.space.decode_point(point) | levels for point, levels in zip(points, observed, strict=True)]

    def apply_adapter(self, adapter: Adapter, y: Array, denoiser: Denoiser, noise: Noise) -> Params:
        features = self.compute_adapter_features(y, noise)
        features = features if adapter.anchors is None else refine_features(features, y, noise)
        return denoiser.space.decode_point(adapter.predict_point(features, denoiser))

    def find_adapter(self, denoiser: Denoiser, noise: str | Noise) -> Adapter | None:
        """The adapter with this exact key, else one from formats 1 to 3, whose keys omit bound values."""
        legacy = self.adapters.get(make_adapter_key(denoiser, noise, include_bound_values=False))
        return self.adapters.get(
            make_adapter_key(denoiser, noise), legacy if legacy and legacy.ignores_bound_values else None
        )

    def find_fine_tuned_model(self, denoiser: Denoiser, noise: str | Noise) -> TrainedModel | None:
        """The latest model that was fine-tuned for exactly this denoiser and noise."""
        key = make_adapter_key(denoiser, noise)
        return next((model for model in reversed(self.models) if key in model.notes.get("fine_tuned_for", ())), None)

    def supports(self, denoiser: Denoiser, noise: str | Noise) -> bool:
        """Whether an adapter or a model can predict for this configuration."""
        return bool(self.find_adapter(denoiser, noise)) or not self.check_supported(denoiser, noise)

    def select_model(self, denoiser: str, noise: str | Noise, y: Array | None = None) -> TrainedModel:
        """The first specialist for this configuration whose encoder supports `y`, else the denoiser's fallback."""
        for model in self.model_table.get((denoiser, str(noise)), []):
            if y is None or model.network.encoder.supports_image(y):
                return model
        return self.model_table[denoiser, ANY_NOISE][0]

    @use_full_precision()
    def compute_adapter_features(self, y: Array, noise: str | Noise) -> Array:
        """An adapter's input: (1, level, level², content, the network's unit-norm features, two contrasts).

        `level` is log₁₀(σ / 0.07). `content` is the first predicted TV coordinate, minus `level` for Gaussian noise.
        """
        noise = self.resolve_noise(noise)
        y, model = extract_noisy_region(y, noise), self.models[0]
        tv, tv_noise = (DENOISERS["huber-tv"], noise) if noise.has_impulses else (DENOISERS["l2-tv"], GAUSSIAN)
        inputs = model.prepare_input(y)
        with self.network.limit_threads():
            h = self.network.eval().compute_features(inputs, self.network.make_condition(tv, tv_noise, [{}]))
        sigma = max(estimate_sigma(y), 1e-3)
        level = np.log10(sigma / 0.07)
        content = model.predict_point(inputs, tv, tv_noise, {})[0] - level * tv_noise.is_white_gaussian
        unit_features = torch.nn.functional.normalize(h)[0].cpu().numpy()
        return np.r_[1, level, level**2, content, unit_features, compute_contrasts(y, sigma)]

    def check_supported(self, denoiser: Denoiser, noise: str | Noise) -> str | None:
        """An error message if no model supports the configuration, else None.

        The denoiser must be a trained one, and each noise component must have been trained with its data term.
        """
        if self.find_fine_tuned_model(denoiser, noise):
            return None
        configurations = [(name, trained) for name, trained in self.model_table if trained != ANY_NOISE]
        denoiser_names = dict(configurations)
        if denoiser.name not in denoiser_names:
            if reason := self.notes.get("unsupported_data_terms", {}).get(denoiser.data_term):
                return f"predictor does not support {denoiser.name}: {reason}"
            if (solver := PAPER_SOLVERS.get(denoiser.name)) in denoiser_names:
                return f"predictor supports the paper's solvers only: use {solver} for {denoiser.name}"
            added = [*self.adapters, *(key for model in self.models for key in model.notes.get("fine_tuned_for", ()))]
            return (
                f"predictor does not support {make_adapter_key(denoiser, noise)}. "
                f"Supported denoisers: {', '.join([*denoiser_names, *added])}. Add it with hd.adapt."
            )
        data_terms = {name: built_in.data_term for name, built_in in DENOISERS.items()}
        data_terms |= {name: data_term for name, (data_term, _) in self.network.vocabulary.terms.items()}
        related = [name for name, data_term in data_terms.items() if data_term == denoiser.data_term != "other"]
        noises = sorted({trained for name, trained in configurations if name in (denoiser.name, *related)})
        components = set(self.resolve_noise(noise).components)
        if not components or not components <= {part for trained in noises for part in self.noises[trained].components}:
            return (
                f"predictor has no labels for {denoiser.name} with noise={str(noise)!r}, "
                f"only with {', '.join(noises)}. Add it with hd.adapt."
            )
        return None

    def save(self, path: str | Path) -> None:
        """Write one safetensors file at `path`."""
        write_predictor(path, self.models, self.adapters)

    @classmethod
    def load(cls, path: str | Path, network: Network | None = None) -> Predictor:
        """Read the predictor at `path`. A custom encoder or head needs `network`, into which the weights are loaded."""
        return cls(*read_predictor(path, network))


def make_adapter_key(denoiser: Denoiser, noise: str | Noise, include_bound_values: bool = True) -> str:
    """The key `name(parameters) [bound values] with NOISE noise`, which predictor files store."""
    parameters = ", ".join(
        f"{item.name} {'|'.join(map(str, item.choices)) or item.scale}".removesuffix(" log")
        for item in denoiser.space.hyperparameters
    )
    bound_values = f" [{denoiser.bound_values}]" if include_bound_values and denoiser.bound_values else ""
    return f"{denoiser.name}({parameters}){bound_values} with {noise} noise"


def get_adapter_noise_key(adapter_key: str) -> str:
    """The NOISE in a key from `make_adapter_key`."""
    return re.split(r"[)\]] with ", adapter_key)[-1].removesuffix(" noise")


def resolve_camera_levels(y: Array, noise: str | Noise, gain: float | None, read_noise: float | None) -> Params:
    """Validate `gain` and `read_noise`. A value of None is estimated from `y`."""
    if gain is None or read_noise is None:
        estimate = estimate_gain(y, read_noise=get_noise(noise).has_gaussian)
        gain = estimate["gain"] if gain is None else gain
        read_noise = estimate["read_noise"] if read_noise is None else read_noise
    validate_camera(gain, read_noise)
    return {"gain": float(gain), "read_noise": float(read_noise)}


@cache
def load_pretrained(model: str = "hyperdn+") -> Predictor:
    """Load a predictor that ships with the package, or the authors'. Repeated calls return the same object."""
    if model == "hyperdn-authors":
        from hyperdn_lib.inference.authors_checkpoint import load_authors_model  # its downloader is slow to import

        predictor = Predictor([load_authors_model()])
    elif model in PRETRAINED_PATHS:
        predictor = Predictor.load(PRETRAINED_PATHS[model])
    else:
        raise ValueError(f"unknown model {model!r}; choose from {', '.join(PRETRAINED_PATHS)}, hyperdn-authors")
    if model != "hyperdn+":  # the others were trained only on the paper's noise levels
        predictor.notes["noise_limits"] = {name: get_paper_noise_limits(noise) for name, noise in NOISES.items()}
    return predictor
