"""Rebuilds the ablation lab's frozen features from BSDS500 and the committed labels: `python -m tools.lab_features`."""

from hyperdn_lib.study import sources
from hyperdn_lib.study.lab.features import write_features
from hyperdn_lib.study.study import Study

DENOISER, MIXTURE = "huber-tv-admm", "bw-impulse+gaussian"  # the task of the paper's Table 7

if __name__ == "__main__":
    study = Study("laptop", {"committed": ["labels"]})
    label_counts = (
        sources.plan_paper_sources(study.config)
        | sources.plan_mixture_components(study.config, DENOISER, MIXTURE, study.config.mixed_labels)
        | sources.plan_mixture_tests(study.config, DENOISER, MIXTURE)
    )
    write_features(study.committed_directory, study.get_labels(label_counts))
