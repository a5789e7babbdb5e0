"""The verdicts' rules, and the committed verdicts and findings that follow from them."""

import numpy as np
import pandas as pd
import pytest

from hyperdn_lib.study import paths
from hyperdn_lib.study.claims import findings, judges, rules
from hyperdn_lib.study.intervals import Interval
from hyperdn_lib.study.reproduce import report
from hyperdn_lib.study.study import Study

COMMITTED = paths.get_committed_directory()


def make_scores(denoiser="l2-tv-bregman", seed_count=3, spread=0.002, **gaps):
    rng, rows = np.random.default_rng(0), []
    for method, gap in gaps.items():
        for seed, image in np.ndindex(seed_count, 30):
            row = {"method": method.replace("_", "-"), "seed": seed, "image": image, "photo": f"photo {image}"}
            rows.append(row | {"gap_db": rng.normal(gap, spread)})
    return pd.DataFrame(rows).assign(dataset="cbsd68", denoiser=denoiser, noise="gaussian")


def get_verdicts(claims):
    return [claim.verdict for claim in claims]


@pytest.mark.parametrize(
    ("gap", "expected"),
    [(0.01, ["holds", "holds"]), (0.015, ["undecided", "holds"]), (0.1, ["does not hold", "holds"])]
    + [(0.5, ["does not hold", "does not hold"])],
)
def test_gap_is_judged_against_the_papers_figure_and_its_largest_gap(gap, expected):
    assert get_verdicts(judges.judge_cross_resolution(make_scores(hyperdn=gap))) == expected


@pytest.mark.parametrize(
    ("sure_gap", "expected"),
    [(0.08, ["holds", "holds"]), (0.04, ["holds", "does not hold"]), (0.01, ["does not hold", "does not hold"])],
)
def test_lead_gets_a_verdict_on_its_sign_and_one_on_its_size(sure_gap, expected):
    claims = list(judges.judge_classical(make_scores(hyperdn=0.02, sure=sure_gap, mean_label=2)))
    assert [(claim.question, claim.limit) for claim in claims[2:]] == [
        ("sign", "over 0 dB"),
        ("size", "over 0.0375 dB"),
    ]
    assert get_verdicts(claims[2:]) == expected


@pytest.mark.parametrize("seed_count", [1, 3])
def test_failure_of_a_small_run_is_reported_as_a_failure(seed_count):
    scores = make_scores("huber-tv-admm", seed_count, hyperdn=0.7, cnn_mean=9, mean_opt=9)
    claims = judges.judge_mixed_noise(scores.assign(noise="bw-impulse+gaussian", labels=10))
    assert get_verdicts(claims) == ["does not hold"] + ["holds"] * 4


def test_ablations_and_their_parameter_errors_can_fail():
    scores = make_scores(hyperdn=0.2, plain_mlp=0.15, all_stages=0.6)
    claims = list(judges.judge_ablations(scores.assign(relative_error=scores["gap_db"])))
    assert get_verdicts(claims) == (["does not hold"] * 2 + ["holds"] * 2) * 2


def test_undecided_claim_estimates_the_evidence_that_would_decide_it():
    from_seeds, from_photos = Interval(1, -1, 3, 0, 1), Interval(1, -1, 3, 1, 0)  # twice too wide: 4 times the data
    assert rules.describe_required_evidence(from_seeds, 0) == "about 4 times the seeds"
    assert rules.describe_required_evidence(from_photos, 0) == "about 4 times the photographs"
    verdicts = report.load_verdicts(COMMITTED)
    assert ((verdicts["verdict"] == "undecided") == (verdicts["to_decide"] != "")).all()


@pytest.mark.parametrize(
    ("notebook", "judge"),
    [
        ("04_few_shot_diffpir", judges.judge_few_shot),
        ("05_mixed_noise", judges.judge_mixed_noise),
        ("06_cross_resolution", judges.judge_cross_resolution),
        ("07_sure_comparison", judges.judge_classical),
    ],
)
def test_committed_verdicts_follow_from_the_committed_scores(notebook, judge):
    expected = [list(claim) for claim in judge(pd.read_parquet(COMMITTED / notebook / "scores.parquet"))]
    committed = pd.read_csv(COMMITTED / notebook / "verdicts.csv", dtype=str).fillna("")
    assert expected and committed.values.tolist()[: len(expected)] == expected


def test_readme_states_the_findings_of_the_committed_results():
    readme = " ".join((paths.find_project_directory() / "README.md").read_text(encoding="utf-8").split())
    statements = findings.list_findings(COMMITTED)
    assert len(statements) == 5 and [statement for statement in statements if statement not in readme] == []


def test_custom_dataset_gives_no_verdict(tmp_path):
    study, scores = Study(out=tmp_path, notebook="06_cross_resolution"), make_scores(hyperdn=0).assign(dataset="mine")
    study.show_verdicts(judges.judge_cross_resolution(scores), scores)
    report.write_report(tmp_path, study.config)
    assert report.load_verdicts(tmp_path).empty
