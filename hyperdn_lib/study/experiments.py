"""The networks, training configurations and training runs that several notebooks share.

Each `train_*` function takes its network builders and configuration factories as arguments. To change an experiment,
pass another function. Those with a `from_scratch` argument return the committed model if nothing is edited: see
`pretrained.load_unless_edited`.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from IPython.display import Code, display

from hyperdn_lib.inference.predictor import Predictor
from hyperdn_lib.predictor.baseline_cnn import PerConfigurationCNN, make_cnn_config
from hyperdn_lib.predictor.encoders import ConvNeXt
from hyperdn_lib.predictor.heads import SlotReadout
from hyperdn_lib.predictor.losses import compute_role_weighted_loss, compute_slot_mse
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.training import TrainingConfig
from hyperdn_lib.predictor_plus.encoders import GaussianEncoder, ImpulseEncoder, MixtureEncoder, StatisticsEncoder
from hyperdn_lib.predictor_plus.losses import compute_curve_loss, compute_regret_loss
from hyperdn_lib.predictor_plus.network import CurveReadout, PlusNetwork
from hyperdn_lib.search.labels import LabelSet
from hyperdn_lib.study import evaluation, pretrained, sources
from hyperdn_lib.study.profiles import Profile
from hyperdn_lib.study.study import Study

ConfigFactory = Callable[[Profile], TrainingConfig]
TABLE_2_MIXTURES = {"huber-tv-admm": "bw-impulse+gaussian", "huber-tgv-120": "rgb-impulse+gaussian"}

# The profile parameters that each committed model's training reads.
SMALL_SOURCE_KEYS = ("pool", "size", "smallest_scale", "validation")
SOURCE_KEYS = (*SMALL_SOURCE_KEYS, "labels", "large_pool", "large_size", "large_labels")
HYPERDN_KEYS = (*SOURCE_KEYS, "large_crops", "backbone", "pretrained", "epochs", "batch", "rate", "checks")
CONVERGED_KEYS = (*SOURCE_KEYS, "extra_labels", "plus_epochs", "plus_batch", "plus_rate", "draws")
PLUS_KEYS = (*CONVERGED_KEYS, "large_crops")
MIXED_KEYS = (*SMALL_SOURCE_KEYS, "mixed_labels", "mixed_backbone", "pretrained", "mixed_epochs", "mixed_batch", "rate")
CNN_KEYS = (*SMALL_SOURCE_KEYS, "mixed_labels", "cnn_crops")


def show_source(*functions: Callable[..., Any]) -> None:
    """Display the source code of `functions` in a notebook."""
    display(Code("\n\n".join(map(inspect.getsource, functions)), language="python"))


# The paper's method, pretrained on the 13 sources.


def build_paper_network(config: Profile) -> Network:
    """The paper's predictor: stages 0 and 1 of a ConvNeXt, with the slot readout."""
    return Network(ConvNeXt(config.backbone, stages=(0, 1), pretrained=config.pretrained))


def make_paper_config(config: Profile) -> TrainingConfig:
    """The paper's pretraining, with the role-weighted loss of Eq. 5."""
    return TrainingConfig(
        loss=compute_role_weighted_loss,
        epochs=config.epochs,
        batch_size=config.batch,
        learning_rate=config.rate,
        validation_fraction=config.validation,
        validation_count=config.checks,
    )


def train_hyperdn(
    study: Study,
    build_network: Callable[[Profile], Network] = build_paper_network,
    make_config: ConfigFactory = make_paper_config,
    from_scratch: bool = False,
    seed_count: int | None = None,
) -> list[Predictor]:
    """Return `hyperdn` for each seed, trained on the paper's 13 sources. `seed_count` overrides `seeds`."""
    overrides = {"build_network": (build_network, build_paper_network), "make_config": (make_config, make_paper_config)}
    if not from_scratch and (loaded := pretrained.load_unless_edited(study, "hyperdn", None, HYPERDN_KEYS, overrides)):
        return loaded
    config = study.config
    label_sets = study.get_labels(sources.plan_paper_sources(config))
    return study.train(partial(build_network, config), label_sets, make_config(config), seed_count or config.seeds)


# The paper's method, trained on the two single noises of a mixture.


def get_single_noise_labels(study: Study, denoiser: str, mixture: str, count: int) -> list[LabelSet]:
    """Return `count` labels for each single noise of `mixture`."""
    return study.get_labels(sources.plan_mixture_components(study.config, denoiser, mixture, count), save=True)


def build_single_noise_network(config: Profile, head: Any = SlotReadout, stages: Sequence[int] = (0, 1)) -> Network:
    """The paper's predictor on the backbone of the mixed-noise experiment."""
    return Network(ConvNeXt(config.mixed_backbone, stages, config.pretrained), head)


def make_single_noise_config(config: Profile) -> TrainingConfig:
    """The paper's mixed-noise training, with the unweighted loss of Eq. 4."""
    return replace(
        make_paper_config(config),
        loss=compute_slot_mse,
        epochs=config.mixed_epochs,
        batch_size=config.mixed_batch,
        validation_count=config.mixed_epochs,
    )


def get_mixed_noise_profile(config: Profile, labels: LabelSet) -> Profile:
    """Return `config` with the `seeds` and `mixed_epochs` that apply to the denoiser of `labels`."""
    seed_count, epochs = config.mixed_seeds or config.seeds, config.mixed_epochs
    if labels.source.resolved_denoiser.prior == "tgv":
        seed_count, epochs = config.tgv_seeds or seed_count, config.tgv_epochs or epochs
    return config.model_copy(update={"seeds": seed_count, "mixed_epochs": epochs})


def train_on_single_noises(
    study: Study,
    label_sets: Sequence[LabelSet],
    build_network: Callable[[Profile], Network] = build_single_noise_network,
    make_config: ConfigFactory = make_single_noise_config,
    seed_count: int | None = None,
) -> list[Predictor]:
    """Return `hyperdn` for each seed, trained on `label_sets`, which must contain no mixture."""
    config = get_mixed_noise_profile(study.config, label_sets[0])
    seed_count = seed_count or config.seeds
    predictors = study.train(partial(build_network, config), label_sets, make_config(config), seed_count)
    return evaluation.check_zero_shot(predictors)


def train_single_noise_cnn(study: Study, labels: LabelSet) -> list[Predictor]:
    """Return Table 2's CNN for each seed, trained on the labels of one single noise.

    Like `hyperdn`, it is validated after each epoch, and keeps the weights with the lowest validation loss.
    """
    config = get_mixed_noise_profile(study.config, labels)
    name = f"cnn-{labels.source.resolved_denoiser.name}-{labels.source.noise}"
    if loaded := pretrained.load_unless_edited(study, name, None, CNN_KEYS):
        return loaded
    training = make_cnn_config(len(labels), config.cnn_crops)
    training = replace(training, validation_fraction=config.validation, validation_count=int(training.epochs))
    predictors = study.train(PerConfigurationCNN, [labels], training, config.seeds)
    study.save_checkpoint(predictors[0], name)
    return predictors


def train_mixed_noise(
    study: Study,
    denoiser: str,
    mixture: str,
    build_network: Callable[[Profile], Network] = build_single_noise_network,
    make_config: ConfigFactory = make_single_noise_config,
    from_scratch: bool = False,
) -> list[Predictor]:
    """Return Table 2's `hyperdn` for each seed, trained on `mixed_labels` labels of each single noise of `mixture`."""
    overrides = {
        "build_network": (build_network, build_single_noise_network),
        "make_config": (make_config, make_single_noise_config),
        "mixture": (mixture, TABLE_2_MIXTURES.get(denoiser, mixture)),
    }
    name = f"mixed-{denoiser}"
    if not from_scratch and (
        loaded := pretrained.load_unless_edited(study, name, None, MIXED_KEYS, overrides, "mixed_seeds")
    ):
        return evaluation.check_zero_shot(loaded)
    label_sets = get_single_noise_labels(study, denoiser, mixture, study.config.mixed_labels)
    return train_on_single_noises(study, label_sets, build_network, make_config)


# `hyperdn+`: a general network and two specialists.


def build_general_network() -> Network:
    """The `hyperdn+` network for all noises, on wavelet statistics."""
    return PlusNetwork(StatisticsEncoder(), hidden=192)


def build_gaussian_network() -> Network:
    """The specialist for the L2 denoisers with Gaussian noise."""
    return PlusNetwork(GaussianEncoder(128), hidden=128)


def build_impulse_network() -> Network:
    """The specialist for pure impulse noise."""
    return PlusNetwork(ImpulseEncoder(128), hidden=128)


def build_curve_network() -> Network:
    """The impulse specialist for converged solvers: it predicts the PSNR curve along δ/λ, and returns its maximum."""
    return PlusNetwork(ImpulseEncoder(128), CurveReadout, hidden=128)


def make_plus_config(config: Profile) -> TrainingConfig:
    """The training of the general network. Its loss is the gap to the oracle, read from each label's surface."""
    return TrainingConfig(
        loss=compute_regret_loss,
        epochs=config.plus_epochs,
        batch_size=config.plus_batch,
        learning_rate=config.plus_rate,
        weight_decay=0.01,
        validation_fraction=config.validation,
        validation_count=10,
        draw_count=config.draws,
    )


def make_specialist_config(config: Profile) -> TrainingConfig:
    """The training of a specialist: fewer epochs and more weight decay."""
    return replace(make_plus_config(config), epochs=max(config.plus_epochs * 2 // 3, 1), weight_decay=0.2)


def combine_predictors(*networks: Sequence[Predictor]) -> list[Predictor]:
    """Merge, seed by seed, the general network's predictors with the specialists' that follow."""
    return [Predictor([predictor.models[0] for predictor in parts]) for parts in zip(*networks, strict=True)]


def train_plus(
    study: Study,
    build_general: Callable[[], Network] = build_general_network,
    build_gaussian: Callable[[], Network] = build_gaussian_network,
    build_impulse: Callable[[], Network] = build_impulse_network,
    make_general_config: ConfigFactory = make_plus_config,
    make_config_for_specialists: ConfigFactory = make_specialist_config,
    from_scratch: bool = False,
) -> list[Predictor]:
    """Return `hyperdn+` for each seed, trained on the paper's solvers."""
    overrides = {
        "build_general": (build_general, build_general_network),
        "build_gaussian": (build_gaussian, build_gaussian_network),
        "build_impulse": (build_impulse, build_impulse_network),
        "make_general_config": (make_general_config, make_plus_config),
        "make_config_for_specialists": (make_config_for_specialists, make_specialist_config),
    }
    config, load = study.config, pretrained.load_paper_solver_plus
    if not from_scratch and (loaded := pretrained.load_unless_edited(study, "hyperdn+", load, PLUS_KEYS, overrides)):
        return loaded
    label_sets = study.get_labels(sources.plan_paper_sources(config) | sources.plan_paper_extra(config), save=True)
    gaussian_sets = [labels for labels in label_sets if labels.source.denoiser in ("l2-tv-bregman", "l2-tgv-120")]
    impulse_sets = [labels for labels in label_sets if labels.source.resolved_noise.is_pure_impulse]
    return combine_predictors(
        study.train(build_general, label_sets, make_general_config(config), config.seeds),
        study.train(build_gaussian, gaussian_sets, make_config_for_specialists(config), config.seeds),
        study.train(build_impulse, impulse_sets, make_config_for_specialists(config), config.seeds),
    )


def train_converged(
    study: Study,
    build_general: Callable[[], Network] = build_general_network,
    build_gaussian: Callable[[], Network] = build_gaussian_network,
    build_impulse: Callable[[], Network] = build_curve_network,
    make_general_config: ConfigFactory = make_plus_config,
    make_config_for_specialists: ConfigFactory = make_specialist_config,
    from_scratch: bool = False,
) -> list[Predictor]:
    """Return `hyperdn+` for each seed, trained on the converged solvers. `build_impulse` must predict a curve."""
    overrides = {
        "build_general": (build_general, build_general_network),
        "build_gaussian": (build_gaussian, build_gaussian_network),
        "build_impulse": (build_impulse, build_curve_network),
        "make_general_config": (make_general_config, make_plus_config),
        "make_config_for_specialists": (make_config_for_specialists, make_specialist_config),
    }
    config, load = study.config, pretrained.load_converged_plus
    if not from_scratch and (
        loaded := pretrained.load_unless_edited(study, "hyperdn+", load, CONVERGED_KEYS, overrides, "plus_seeds")
    ):
        return loaded
    general_counts = sources.plan_converged_sources(config) | sources.plan_converged_extra(config)
    curve_config = replace(make_config_for_specialists(config), loss=compute_curve_loss)
    return combine_predictors(
        *(
            study.train(build_network, study.get_labels(label_counts, save=True), training_config, config.plus_seeds)
            for build_network, label_counts, training_config in (
                (build_general, general_counts, make_general_config(config)),
                (build_gaussian, sources.plan_gaussian_specialist(config), make_config_for_specialists(config)),
                (build_impulse, sources.plan_impulse_specialist(config), curve_config),
            )
        )
    )


# `hyperdn+` for one mixture.


def get_component_labels(study: Study, denoiser: str, mixture: str, count: int) -> list[LabelSet]:
    """Return the three label sets from which a mixture's surface is composed: each single noise, and no noise."""
    noise_free = study.get_labels(sources.plan_noise_free(study.config, denoiser, count), save=True)
    return get_single_noise_labels(study, denoiser, mixture, count) + noise_free


def build_mixture_network() -> Network:
    """The `hyperdn+` network for one mixture. Its statistics also measure the noise beneath the impulses."""
    return PlusNetwork(MixtureEncoder(96), hidden=96)


def make_mixture_config(config: Profile) -> TrainingConfig:
    """The training on one source alone: more and smaller steps, and more weight decay."""
    return replace(
        make_plus_config(config),
        epochs=config.plus_epochs * 5 // 3,
        batch_size=math.ceil(config.plus_batch / 2),
        learning_rate=config.plus_rate / 2,
        weight_decay=0.2,
        draw_count=min(config.draws, 2),
    )


def train_for_mixture(
    study: Study,
    labels: LabelSet,
    build_network: Callable[[], Network] = build_mixture_network,
    make_config: ConfigFactory = make_mixture_config,
) -> list[Predictor]:
    """Return `hyperdn+` for each seed, trained on the one label set `labels`."""
    return study.train(build_network, [labels], make_config(study.config), study.config.plus_seeds)
