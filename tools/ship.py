"""Builds the pretrained weights that ship with the package. `make weights` runs it."""

from dataclasses import replace

import timm
from safetensors.torch import save_file

from hyperdn_lib.adaptation.regression import add_adapter, extract_local_optima
from hyperdn_lib.blind.classifier import BLIND_WEIGHTS_PATH
from hyperdn_lib.denoisers import get_denoiser
from hyperdn_lib.denoisers.diffpir.priors import PRIOR_WEIGHTS_PATH
from hyperdn_lib.inference.predictor import PRETRAINED_PATHS, Predictor
from hyperdn_lib.predictor.encoders import BUNDLED_BACKBONE, BUNDLED_BACKBONE_PATH
from hyperdn_lib.study import experiments, sources
from hyperdn_lib.study.study import Study
from tools import blind_training, map_training, prior_training


def build_prior_weights(study: Study) -> None:
    """Train DiffPIR's prior at exact noise levels, then fine-tune it on noise up to 1.7 times the stated level."""
    network = prior_training.train_prior(study.config.pool, 12_000, study.cache.directory)
    network = prior_training.train_prior(study.config.pool, 2_400, study.cache.directory, network, max_sigma_ratio=1.7)
    save_file({name: value.contiguous() for name, value in network.state_dict().items()}, PRIOR_WEIGHTS_PATH)


def build_backbone_weights() -> None:
    """Download the small backbone's ImageNet weights, and keep stages 0 and 1."""
    backbone = timm.create_model(BUNDLED_BACKBONE, pretrained=True, features_only=True, out_indices=(0, 1))
    metadata = {"source": f"https://huggingface.co/timm/{BUNDLED_BACKBONE}, by Ross Wightman, under Apache-2.0"}
    save_file(backbone.state_dict(), BUNDLED_BACKBONE_PATH, metadata)


def add_paper_solvers(predictor: Predictor, study: Study) -> Predictor:
    """Append the `hyperdn+` models of the paper's solvers. Their general model covers only the new denoisers."""
    general, *specialists = experiments.train_plus(study)[0].models
    known = [(name, noise) for name, noise in general.known if name not in dict(predictor.models[0].known)]
    return replace(predictor, models=[*predictor.models, *specialists, replace(general, known=known)])


def add_diffpir(predictor: Predictor, study: Study) -> Predictor:
    (labels,) = study.get_labels(sources.plan_few_shot_pool(study.config, "diffpir", study.config.shot_labels))
    return add_adapter(predictor, get_denoiser("diffpir"), extract_local_optima(labels))


if __name__ == "__main__":
    study = Study("laptop", {"seeds": 1, "plus_seeds": 1}, out="results/laptop")
    build_backbone_weights()
    build_prior_weights(study)
    experiments.train_hyperdn(study)[0].save(PRETRAINED_PATHS["hyperdn"])
    converged = experiments.train_converged(study)[0]
    add_diffpir(add_paper_solvers(converged, study), study).save(PRETRAINED_PATHS["hyperdn+"])
    blind_training.train_blind_predictor(study).save(BLIND_WEIGHTS_PATH)
    map_training.build_weights(study.cache.directory)
