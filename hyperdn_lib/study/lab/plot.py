"""The plot of a comparison."""

import pandas as pd
from matplotlib.figure import Figure

from hyperdn_lib.study.lab.summary import BASELINE
from hyperdn_lib.study.plotting.layout import add_legend, make_panels

STYLES = {  # by the sign of both bounds of an interval
    -1: {"color": "tab:blue", "marker": "o", "label": "better than the baseline"},
    0: {"color": "0.45", "marker": "s", "label": "the 95% interval contains zero"},
    1: {"color": "tab:red", "marker": "D", "label": "worse than the baseline"},
}


def plot_differences(table: pd.DataFrame) -> Figure:
    """Plot each variant's paired difference to the baseline and its interval, with one panel for each test set."""
    test_sets = table.groupby("test_set", sort=False)
    figure, panels = make_panels(test_sets.ngroups, size=(4.6, 1.3 + 0.35 * table["variant"].nunique()), sharey=True)
    for axes, (test_set, rows) in zip(panels, test_sets, strict=True):
        baseline_gap, variants = rows.set_index("variant")["gap_db"][BASELINE], rows[rows["variant"] != BASELINE]
        for index, row in enumerate(variants.to_dict("records")):
            difference, lower, upper = row["difference_db"], row["ci_lower_db"], row["ci_upper_db"]
            style = STYLES[(lower > 0) - (upper < 0)]
            axes.errorbar(
                difference, index, xerr=[[difference - lower], [upper - difference]], capsize=3, ls="", **style
            )
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_title(f"{test_set}: the baseline's gap is {baseline_gap:.3f} dB", fontsize=10)
        axes.set(xlabel="variant's gap − baseline's gap (dB)", ylim=(len(variants) - 0.5, -0.5))
        axes.set_yticks(range(len(variants)), variants["variant"], parse_math=False)
        axes.locator_params(axis="x", nbins=6)
    return add_legend(figure)
