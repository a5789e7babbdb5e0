"""The study's five findings in plain sentences, with their numbers read from a results directory."""

from pathlib import Path
from typing import Any

import pandas as pd

from hyperdn_lib.study import paper


def select_gaps(table: pd.DataFrame, method: str, column: str = "gap_db", **cell: Any) -> pd.Series:
    """Return `column` for the rows of `method` that have the given values in the other columns."""
    for name, value in (cell | {"method": method}).items():
        table = table[table[name] == value]
    return table[column]


def format_gaps(gaps: pd.Series, digits: int = 2) -> str:
    """Format one gap, or the range of several, in dB."""
    return " to ".join(dict.fromkeys(f"{gap:.{digits}f}" for gap in (gaps.min(), gaps.max()))) + " dB"


def describe_few_shot(table: pd.DataFrame) -> str:
    """Table 5, and the abstract's main claim."""
    two_labels = format_gaps(select_gaps(table, "hyperdn", labels=2))
    return (
        "**A new denoiser needs few labels, but pretraining is worth less than the paper says.** "
        f"With 2 DiffPIR labels the predictor loses {two_labels}, and a CNN with 64 labels loses "
        f"{format_gaps(select_gaps(table, 'cnn', labels=64))}. The paper's main claim is that the predictor "
        "is ahead there, and ten draws of labels show no lead for either. The same predictor with no pretraining loses "
        f"{format_gaps(select_gaps(table, 'hyperdn-imagenet', labels=2))}, where the paper has "
        f"{format_gaps(select_gaps(table, 'hyperdn-imagenet', 'paper_gap_db', labels=2))}. This depends on the "
        "diffusion model, and ours is far smaller than the paper's."
    )


def describe_rule(table5: pd.DataFrame, table9: pd.DataFrame) -> str:
    """The baseline c·σ̂ᵏ in Tables 5 and 9."""
    rule_gap, gaps = select_gaps(table5, "sigma-squared", labels=1), table5[table5["method"] == "hyperdn"]
    label_count = gaps[gaps["gap_db"] <= rule_gap.max()]["labels"].min()
    return (
        "**For DiffPIR, a formula does as well as the network.** A constant times the squared noise level loses "
        f"{format_gaps(rule_gap, 3)} from one label, and the predictor needs {label_count} labels to match it. The "
        "formula also fits the authors' own DiffPIR labels. For TV, a power of the noise level loses "
        f"{format_gaps(select_gaps(table9, 'power-law'))}, so there the network is worth having."
    )


def describe_cross_resolution(table: pd.DataFrame) -> str:
    """Table 3."""
    return (
        "**Training on small crops transfers to whole photographs, as the paper says.** The predictor loses "
        f"{format_gaps(select_gaps(table, 'hyperdn'))} in all five tests, although its backbone is under a tenth of "
        "the paper's size. This is the finding that depends least on the set-up."
    )


def describe_mixtures(table: pd.DataFrame) -> str:
    """Table 2."""
    tv_gap, tgv_gap, paper_tgv_gap = (
        format_gaps(select_gaps(table, "hyperdn", column, denoiser=denoiser))
        for denoiser, column in (
            ("huber-tv-admm", "gap_db"),
            ("huber-tgv-120", "gap_db"),
            ("huber-tgv-120", "paper_gap_db"),
        )
    )
    averages = pd.concat([select_gaps(table, method) for method in ("cnn-mean", "mean-opt")])
    return (
        "**Unseen mixtures of noise work for one denoiser, and less well for the other.** The predictor loses "
        f"{tv_gap} with Huber-TV, about the paper's figure, and {tgv_gap} with Huber-TGV, where the paper has "
        f"{paper_tgv_gap}. Averaging the answers for the single noises loses {format_gaps(averages, 1)}. The result "
        "depends strongly on the seed, the length of training and the range of the labels' search."
    )


def describe_sure(table: pd.DataFrame) -> str:
    """Table 9."""
    return (
        "**The predictor does not beat SURE, the classical rule that needs no training.** On three test sets SURE "
        f"loses {format_gaps(select_gaps(table, 'sure'), 3)} and the predictor "
        f"{format_gaps(select_gaps(table, 'hyperdn'), 3)}, which reverses the paper's order. The paper's SURE loses "
        f"{format_gaps(select_gaps(paper.get_table('9'), 'sure'))}, so the order depends on how carefully SURE's "
        "minimum is searched for. The predictor is the faster of the two."
    )


def list_findings(results_directory: Path) -> list[str]:
    """Return the five findings as Markdown. The wording describes the committed results."""
    table2, table3, table5, table9 = (
        pd.read_csv(next(results_directory.glob(f"0?_*/table{number}_rows.csv"))) for number in (2, 3, 5, 9)
    )
    table5 = table5[table5["denoiser"] == "diffpir"]
    return [
        describe_few_shot(table5),
        describe_rule(table5, table9),
        describe_cross_resolution(table3),
        describe_mixtures(table2),
        describe_sure(table9),
    ]
