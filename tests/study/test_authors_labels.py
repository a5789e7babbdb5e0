import numpy as np
import pandas as pd
import pytest

from hyperdn_lib.data.authors_files import ORACLE_LABELS, find_authors_file
from hyperdn_lib.study.authors_labels import fit_and_score_rule, read_authors_labels, score_power_rule


def test_rule_is_scored_with_constant_fitted_on_training_labels():
    sigma, grid = np.array([0.01, 0.1]), np.geomspace(0.001, 10, 5)
    training = pd.DataFrame({"sigma": sigma, "target": sigma * [1, 4]})  # c = 2
    curves = [30 - np.abs(np.log10(grid / target)) for target in sigma]  # 1 dB for each decade from c = 1
    tests = pd.DataFrame({"sigma": sigma, "target": sigma, "psnr": 30, "grid": [grid] * 2, "curve": curves})
    expected = {"c": 2, "k": 1, "explained_variance": 1 - np.log10(2) ** 2 / 0.25, "gap_db": np.log10(2)}
    assert fit_and_score_rule(training, tests, 1) == pytest.approx(expected)
    assert fit_and_score_rule(training, tests, None)["k"] == pytest.approx(np.log10(40))


def test_unknown_denoiser_raises():
    with pytest.raises(ValueError, match="denoiser='nlm'"):
        read_authors_labels("nlm", "train")


@pytest.mark.skipif(not find_authors_file(ORACLE_LABELS), reason="the labels are not in HYPERDN_DATA/authors")
def test_published_labels_are_read_and_scored():
    diffpir, cbm3d = read_authors_labels("diffpir", "train"), read_authors_labels("cbm3d", "val")
    assert (len(diffpir), len(cbm3d)) == (4344, 50)
    assert np.log(diffpir[["sigma", "target"]]).corr().iloc[0, 1] ** 2 == pytest.approx(0.993, abs=5e-4)
    for label in cbm3d.itertuples():
        assert np.all(np.diff(label.grid) > 0)
        assert np.interp(label.target, label.grid, label.curve) == pytest.approx(label.psnr)
    rule, constant = (score_power_rule("cbm3d", [8], exponent=exponent)["gap_db"].mean() for exponent in (1, 0))
    assert 0 < rule < constant / 10
