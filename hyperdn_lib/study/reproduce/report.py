"""The README of a results directory: each claim of the paper beside what this run measured."""

from pathlib import Path

import pandas as pd

from hyperdn_lib.study import tables
from hyperdn_lib.study.evaluation import CELL_COLUMNS
from hyperdn_lib.study.profiles import Profile, ProfileError
from hyperdn_lib.utils.files import write_atomically

GENERATED_MARKER = "<!-- Written by `hyperdn reproduce`; edits are lost. -->"

VERDICT_RULES = """\
A gap is the oracle's PSNR minus a method's, in dB, and a lead is a baseline's gap minus that of `hyperdn`, the paper's
method. `here` is our estimate with its 95% interval over seeds and photographs. A claim *holds* if the whole interval
passes `limit`, *does not hold* if none of it does, and is else *undecided*. docs/verdicts.md has the rules, and
docs/departures.md lists how the study differs from the papers. `manifest.json` has the parameters, versions, hardware
and run times. In the tables, ± is the standard deviation over seeds.
"""
GAP_TABLES = {  # table: (title, rows, column)
    "table2": ("Table 2: zero-shot transfer to mixed noise", ["denoiser", "noise"], "method"),
    "variants": ("Table 2's `hyperdn` for Huber-TV, with other labels", ["variant", "labels"], "method"),
    "table3": ("Table 3: cross-resolution transfer", CELL_COLUMNS, "method"),
    "table5": ("Table 5: few-shot transfer", ["denoiser", "labels"], "method"),
    "own_denoisers": ("`hd.adapt` on eight denoisers", ["denoiser"], "method"),
    "table9": ("Table 9: beside the classical methods", ["denoiser", "method"], "dataset"),
}
PLAIN_TABLES = {
    "label_cost": "Core-seconds for a small and for a large label",
    "authors_protocol": "Table 2's `hyperdn`, scored by the authors' protocol",
    "authors_rule": "The rule c·σᵏ on the authors' labels",
    "selection_times": "Table 9: the time to choose λ",
    "table4": "Table 4: the sources",
    "table6": "Table 6: throughput and memory",
    "table7": "Table 7: the head",
    "table8": "Table 8: the stages",
    "mixed_rules": "Rules for composing surfaces, on the crops that chose one",
    "diffpir_prior": "DiffPIR's oracle over the TV oracle",
    "diffpir_zeta": "DiffPIR's ζ",
    "tuning": "`hd.tune`: `percent` is the PSNR's shortfall, `strength` the main parameter over the oracle's",
    "tuning_start": "`hd.tune`, started at the prediction",
    "speed_tv": "Speed: TV to an RMS error of 1e-3 beside scikit-image, on one thread",
    "speed_iteration": "Speed: nanoseconds for each colour pixel and iteration, on one thread",
    "speed_cores": "Speed: two cores against one",
    "speed_choosing": "Speed: choosing λ for one photograph, on one thread",
    "speed_labels": "Speed: a label, averaged over the 13 sources",
    "speed_features": "Speed: the other functions, and the command",
    "maps_neural": "`hd.denoise` on whole photographs beside published neural denoisers: PSNR in dB",
    "maps_noises": "`hd.denoise` with weight maps: dB over the `colour-tv` oracle",
    "maps_parts": "Weight maps with a part taken away: dB over the `colour-tv` oracle",
    "maps_peers": "Weight maps beside other denoisers, on Gaussian noise and one core",
    "blind_synthetic": "`hd.denoise` on 8-bit crops: PSNR in dB",
    "blind_camera": "`hd.denoise` on camera files",
    "blind_clean": "`hd.denoise` on clean images: PSNR against the input",
}


def check_overwritable(path: Path) -> None:
    """Raise ProfileError if `path` exists and is not a generated report."""
    if path.exists() and not path.read_bytes().startswith(GENERATED_MARKER.encode()):
        raise ProfileError(f"{path} exists and is not a generated report: choose another --out")


def load_verdicts(output_directory: Path) -> pd.DataFrame:
    """Return the verdicts of all notebooks as one table of strings."""
    saved_tables = [pd.read_csv(path, dtype=str) for path in sorted(output_directory.glob("*/verdicts.csv"))]
    return pd.concat(saved_tables, ignore_index=True).fillna("") if saved_tables else pd.DataFrame()


def write_report(output_directory: Path, config: Profile) -> None:
    """Write README.md from the saved verdicts and tables."""
    paths = {
        path.stem: path for path in [*output_directory.glob("table?.csv"), *output_directory.glob("[0-9][0-9]_*/*.csv")]
    }
    saved_tables = {name: pd.read_csv(path) for name, path in paths.items()}
    origin = {name: f"From `{path.relative_to(output_directory).as_posix()}`." for name, path in paths.items()}
    sections = [GENERATED_MARKER, f"# Results under `{config.profile}`", VERDICT_RULES.strip()]
    sections += [
        "## The papers' claims",
        load_verdicts(output_directory).to_markdown(index=False, disable_numparse=True),
    ]
    for name, (title, rows, column) in GAP_TABLES.items():
        if name in saved_tables:
            wide = tables.pivot_gaps(saved_tables[name], rows, column).reset_index()
            sections += [f"## {title}", origin[name], wide.to_markdown(index=False, disable_numparse=True)]
    for name, title in PLAIN_TABLES.items():
        if name in saved_tables:
            plain = tables.hide_missing(
                saved_tables[name].drop(columns="hardware", errors="ignore").dropna(axis=1, how="all").round(4)
            )
            sections += [f"## {title}", origin[name], plain.to_markdown(index=False)]
    with write_atomically(output_directory / "README.md") as temporary_path:
        temporary_path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
