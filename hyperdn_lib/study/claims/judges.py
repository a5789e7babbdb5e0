"""The papers' claims, table by table. Each function takes a table of per-image scores, and yields rows of verdicts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from hyperdn_lib.study import intervals, paper
from hyperdn_lib.study.claims import rules
from hyperdn_lib.study.claims.measures import measure_gap, measure_lead, measure_ratio
from hyperdn_lib.study.claims.rules import Claim

Cell = dict[str, Any]  # the values of the columns that identify one cell of a table
STATED_LABEL_COUNTS = (1, 2, 4, 16, 32)  # the paper's text states a gap to DiffPIR's oracle at these
BASELINE_NAMES = {
    "cnn": "the CNN",
    "hyperdn-imagenet": "ImageNet weights alone",
    "cnn-mean": "the mean of two CNNs",
    "mean-opt": "the mean of two mean labels",
    "plain-mlp": "the plain head",
    "slot-affine": "the affine head",
    "stage-0": "stage 0 alone",
    "all-stages": "all four stages",
    "mean-label": "one fixed λ",
    "sure": "SURE",
}


def iterate_paper_cells(scores: pd.DataFrame, table: str) -> Iterator[tuple[Cell, pd.DataFrame]]:
    """Yield each cell for which the paper's `table` has a figure, with its scores."""
    columns = ["dataset", "denoiser", "noise"]
    for values, rows in scores.groupby(columns, sort=False):
        cell = dict(zip(columns, values, strict=True))
        if pd.notna(get_paper_gap(table, cell)):
            yield cell, rows


def get_paper_gap(table: str, cell: Cell, method: str = "hyperdn") -> float:
    """Return the paper's gap in dB for one method and cell, or NaN."""
    return paper.get_gap(table, cell | {"method": method})


def judge_lead_over(baseline: str, table: str, cell: Cell, scores: pd.DataFrame, context: str = "") -> Iterator[Claim]:
    """Judge the sign and the size of the lead of `hyperdn` over one baseline."""
    paper_lead = get_paper_gap(table, cell, baseline) - get_paper_gap(table, cell)
    claim = f"Table {table}: HyperDn leads {BASELINE_NAMES[baseline]}{context}"
    return rules.judge_lead(claim, paper_lead, measure_lead(scores, baseline))


def judge_mixed_noise(scores: pd.DataFrame) -> Iterator[Claim]:
    """Table 2."""
    for cell, rows in iterate_paper_cells(scores, "2"):
        context = f" for {cell['denoiser']} with {cell['noise']}"
        yield rules.judge_gap(
            f"Table 2: HyperDn is near the oracle{context}", get_paper_gap("2", cell), measure_gap(rows)
        )
        for baseline in ("cnn-mean", "mean-opt"):
            yield from judge_lead_over(baseline, "2", cell, rows, context)


def judge_cross_resolution(scores: pd.DataFrame) -> Iterator[Claim]:
    """Table 3. The paper calls its largest gap "near-oracle", so that gap defines the term."""
    largest_gap, cases = paper.get_table("3")["gap_db"].max(), []
    for cell, rows in iterate_paper_cells(scores, "3"):
        context, interval = f"{cell['denoiser']} with {cell['noise']} on {cell['dataset']}", measure_gap(rows)
        yield rules.judge_gap(f"Table 3: the gap for {context}", get_paper_gap("3", cell), interval)
        cases.append(rules.judge_gap(context, largest_gap, interval))
    if cases:
        yield rules.judge_every_case("Table 3: HyperDn stays near the oracle in every cell", cases)


def judge_label_cost(small_seconds: pd.Series, large_seconds: pd.Series) -> Iterator[Claim]:
    """Section 3.4, from the denoiser's time for equally many small and large labels."""
    large, small = np.array([large_seconds]), np.array([small_seconds])
    interval = intervals.compute_ratio_interval(large, small, range(len(large_seconds)))
    claim = "Table 3: a large label costs many times the denoiser time of a small one"
    return rules.judge_ratio(claim, paper.get_table("3")["value"].max(), interval)


def describe_label_count(label_count: Any) -> str:
    """Return a phrase such as " with 2 labels"."""
    return f" with {label_count} label{'s' * (label_count != 1)}"


def judge_few_shot(scores: pd.DataFrame) -> Iterator[Claim]:
    """Table 5, from scores with a column `labels`; and the published version's claim about non-local means."""
    scores_by_count = dict(iter(scores.query("denoiser == 'diffpir'").groupby("labels")))
    cells = {count: {"denoiser": "diffpir", "noise": "gaussian", "labels": count} for count in scores_by_count}
    if {2, 64} <= set(cells) and "cnn" in set(scores["method"]):
        rows = pd.concat(
            [scores_by_count[2].query("method == 'hyperdn'"), scores_by_count[64].query("method == 'cnn'")]
        )
        paper_lead = get_paper_gap("5", cells[64], "cnn") - get_paper_gap("5", cells[2])
        claim = "Abstract: HyperDn with 2 DiffPIR labels outperforms the CNN with 64"
        yield from rules.judge_lead(claim, paper_lead, measure_lead(rows, "cnn"))
    signs = []
    for count, rows in scores_by_count.items():
        if pd.isna(get_paper_gap("5", cells[count])):  # the paper does not try this number of labels
            continue
        context = describe_label_count(count)
        if count in STATED_LABEL_COUNTS:
            claim = f"Table 5: HyperDn is near DiffPIR's oracle{context}"
            yield rules.judge_gap(claim, get_paper_gap("5", cells[count]), measure_gap(rows))
        for baseline, stated_counts in (("cnn", (1,)), ("hyperdn-imagenet", (1, 2))):
            if baseline not in set(rows["method"]):
                continue
            sign, size = judge_lead_over(baseline, "5", cells[count], rows, context)
            signs.append(sign._replace(claim=BASELINE_NAMES[baseline] + context))
            if count in stated_counts:
                yield from (sign, size)
    if signs:
        yield rules.judge_every_case("Table 5: HyperDn leads both baselines at every number of labels", signs)
    rows = scores.query("denoiser == 'nlm' and labels == 2")
    if "cnn" in set(rows["method"]):
        claim = "Published version: HyperDn leads the CNN with 2 labels of non-local means"
        yield from rules.judge_lead(claim, paper.get_table("published")["value"].max(), measure_lead(rows, "cnn"))


def judge_zeta(zetas: pd.DataFrame) -> Claim:
    """Appendix A, from the number of `images` and the number on which each `zeta` is best."""
    best_count, image_count = zetas.set_index("zeta").loc[1.0, ["best_on", "images"]].astype(int)
    here, verdict = f"{best_count} of {image_count} images", rules.HOLDS if best_count == image_count else rules.FAILS
    return Claim("Table 5: every image's best ζ is 1", "every case", "all images", "all images", here, verdict)


def judge_ablations(scores: pd.DataFrame) -> Iterator[Claim]:
    """Tables 7 and 8, for the variants in `scores`, which has a column `relative_error`."""
    methods = set(scores["method"])
    for table, baseline in (("7", "plain-mlp"), ("7", "slot-affine"), ("8", "stage-0"), ("8", "all-stages")):
        if baseline in methods:
            yield from judge_lead_over(baseline, table, {}, scores)
    if {"plain-mlp", "slot-affine"} <= methods:
        paper_lead = get_paper_gap("7", {}, "plain-mlp") - get_paper_gap("7", {}, "slot-affine")
        interval = measure_lead(scores, "plain-mlp", "slot-affine")
        yield from rules.judge_lead("Table 7: the affine head leads the plain head", paper_lead, interval)
    for table, baseline in (("7", "plain-mlp"), ("8", "all-stages")):
        if baseline in methods:
            theirs, ours = (paper.get_value(table, {"method": name}, "value") for name in (baseline, "hyperdn"))
            claim = f"Table {table}: the parameter error is larger with {BASELINE_NAMES[baseline]}"
            yield from rules.judge_ratio(claim, theirs / ours, measure_ratio(scores, "relative_error", baseline))


def judge_classical(scores: pd.DataFrame) -> Iterator[Claim]:
    """Table 9's gaps."""
    for cell, rows in iterate_paper_cells(scores, "9"):
        for baseline in ("mean-label", "sure"):
            yield from judge_lead_over(baseline, "9", cell, rows, f" on {cell['dataset']}")


def judge_selection_time(sure_ms: pd.Series, hyperdn_ms: pd.Series) -> Iterator[Claim]:
    """Table 9's times, from both methods' times on the same images. The paper's ratio compares a GPU with a CPU."""
    interval = intervals.compute_ratio_interval(np.array([sure_ms]), np.array([hyperdn_ms]), range(len(sure_ms)))
    times = paper.get_table("9").groupby("method")["ms"].sum()
    claim = "Table 9: SURE takes longer than HyperDn to choose λ on the same machine"
    yield rules.judge_limit(claim, "sign", times["sure"] / times["hyperdn"], interval, 1, "×")
    yield Claim("Tables 6 and 9: HyperDn's times on a GPU", "size", "see the tables", "", "", rules.UNTESTED)


def judge_tuning(table: pd.DataFrame) -> Iterator[Claim]:
    """Floquet et al., from each denoiser's mean and worst shortfall in percent."""
    limit = paper.get_table("review")["value"].max()
    for method in ("n2n", "r2r"):
        mean, worst = table[table["method"] == method][["percent", "worst_percent"]].max()
        verdict = rules.HOLDS if worst < limit else rules.FAILS if mean > limit else rules.UNDECIDED
        to_decide = "whether the claim is about the mean or about every image" * (verdict == rules.UNDECIDED)
        claim, limit_text = f"Floquet et al.: {method} comes within 1% of the best PSNR", f"under {limit:.0f}%"
        here = f"worst denoiser {mean:.2f}%, worst image {worst:.2f}%"
        yield Claim(claim, "every case", limit_text, limit_text, here, verdict, to_decide)
