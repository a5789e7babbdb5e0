"""The `hyperdn` command. Each subcommand imports what it needs, so that `--help` is fast."""

import io
import json
import os
import signal
import sys
import threading
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import click

from hyperdn_lib.cli.messages import format_line, format_report, report_skipped
from hyperdn_lib.utils.files import exit_without_temporary_files

DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
RANGE_OPTION = click.option(
    "--range", "ranges", multiple=True, metavar="NAME=RANGE", help="h=0.003:0.5, k=0:1:linear, n=3:11:int or mode=a,b."
)


@click.group()
@click.version_option(package_name="hyperdn")
def main() -> None:
    """Choose denoisers' parameters, and reproduce the HyperDn study."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # stderr already escapes what the console's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)


def handle_termination() -> None:
    """Make SIGTERM and SIGHUP delete temporary files, until the current command ends."""
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
            signal.signal(number, lambda number, _: exit_without_temporary_files(128 + number))
            click.get_current_context().call_on_close(partial(signal.signal, number, signal.SIG_DFL))


@main.command()
@click.option("--profile", default="quick", show_default=True, metavar="quick|laptop|paper|FILE.yml")
@click.option("--only", multiple=True, metavar="NN", help="Run this notebook alone. May be repeated.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change a parameter. May be repeated.")
@click.option(
    "--out", "output_directory", type=click.Path(file_okay=False, path_type=Path), help="Default: results/<profile>."
)
def reproduce(profile: str, only: tuple[str, ...], settings: tuple[str, ...], output_directory: Path | None) -> None:
    """Run the notebooks, and write every table and figure. A stopped run resumes."""
    from hyperdn_lib.study.reproduce import runner

    try:
        directory = runner.reproduce(profile, only, settings, output_directory)
    except (runner.ProfileError, runner.NotebookError, OSError) as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"Tables, figures and the executed notebooks are in {directory}")


@main.command()
@click.option("--table", "names", multiple=True, metavar="N|NAME", help="Check this table alone. May be repeated.")
@click.option("--images", "image_count", default=1, type=click.IntRange(1), help="Images for each row. Default: 1.")
@click.option("--full", "is_full", is_flag=True, help="Also rerun the slow rows that have no per-image scores.")
@click.option("--results", "directory", type=DIRECTORY, help="A results directory. Default: the committed one.")
def verify(names: tuple[str, ...], image_count: int, is_full: bool, directory: Path | None) -> None:
    """Recompute committed numbers without training, and print each beside the committed one."""
    from hyperdn_lib.data.datasets import DataError
    from hyperdn_lib.study.verification.verify import verify_results

    try:
        failure_count = verify_results(names, directory, image_count, is_full)
    except (ValueError, DataError, OSError) as error:
        raise click.ClickException(str(error)) from error
    sys.exit(int(failure_count > 0))


@main.command("notebooks")
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def copy_notebooks(directory: Path) -> None:
    """Copy the notebooks, their parameter files and the committed results into DIR."""
    from hyperdn_lib.study import paths

    try:
        paths.copy_material(directory)
    except OSError as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"Run `jupyter lab` in {directory}, and open notebooks/00_overview.ipynb")


@main.command()
@click.argument("inputs", nargs=-1, required=True, metavar="IN...", type=click.Path(path_type=Path, readable=False))
@click.option("-o", "--output", required=True, metavar="OUT", help="A file; or a directory, for several inputs.")
@click.option(
    "--denoiser",
    "denoiser_spec",
    default="auto",
    metavar="NAME|FILE.py:FUNCTION",
    help="Such as huber-tgv. Default: auto.",
)
@RANGE_OPTION
@click.option(
    "--predictor", "predictor_path", type=click.Path(exists=True, dir_okay=False), help="A file from `hyperdn adapt`."
)
@click.option("--strength", default=1.0, type=click.FloatRange(0, 1000), help="0 changes nothing. Default: 1.")
@click.option("--noise", default="auto", metavar="NAME", help="Such as camera or bw-impulse. Default: auto.")
@click.option("--channel-axis", metavar="N|none", help="Of a .npy array. Further leading axes are frames.")
@click.option("--json", "as_json", is_flag=True, help="Report each file as one line of JSON.")
@click.option("--strip-metadata", is_flag=True, help="Omit EXIF, location and all else that display does not need.")
@click.option("--overwrite", is_flag=True, help="Replace outputs that exist.")
def denoise(
    inputs: tuple[Path, ...],
    output: str,
    denoiser_spec: str,
    ranges: tuple[str, ...],
    predictor_path: str | None,
    strength: float,
    noise: str,
    channel_axis: str | None,
    as_json: bool,
    strip_metadata: bool,
    overwrite: bool,
) -> None:
    """Denoise image files (PNG, JPEG, TIFF, WebP, BMP, .npy) or directories of them. No parameters are needed."""
    if denoiser_spec == "auto":  # our own threads use every core, and idle BLAS threads would busy-wait
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from tqdm import tqdm

    import hyperdn_lib as hd
    from hyperdn_lib.cli import batch, custom_denoiser
    from hyperdn_lib.noise.models import get_noise

    try:
        predictor = hd.Predictor.load(predictor_path) if predictor_path else None
        adapters = predictor.adapters if predictor else {}
        denoiser = None if denoiser_spec == "auto" else custom_denoiser.load_denoiser(denoiser_spec, ranges, adapters)
        if noise != "auto":
            (predictor.resolve_noise if predictor else get_noise)(noise)
        axis: Any = "auto" if channel_axis is None else None if channel_axis.lower() == "none" else int(channel_axis)
        pairs, skipped = batch.assign_outputs(inputs, Path(output), is_output_directory=output.endswith(("/", "\\")))
    except (ValueError, OSError) as error:
        raise click.ClickException(format_line(str(error))) from error
    report_skipped(skipped)
    options: Any = {"denoiser": denoiser, "noise": noise, "predictor": predictor, "strength": strength}
    denoise_file = partial(batch.denoise_file, overwrite=overwrite, channel_axis=axis, strip=strip_metadata, **options)
    handle_termination()
    # A user's denoiser may not be thread-safe.
    has_failed, outcomes = (
        False,
        batch.process_files(denoise_file, pairs, parallel=not denoiser or denoiser.is_built_in),
    )
    tqdm.set_lock(threading.RLock())  # the default lock is a named semaphore, which a signal would leak
    progress = tqdm(pairs, unit="file", disable=None if len(pairs) > 1 else True)
    for (input_path, _), outcome in zip(progress, outcomes, strict=True):
        if isinstance(outcome, Exception):
            has_failed, message = True, str(outcome).replace("channel_axis=None", "--channel-axis none")
            tqdm.write(format_line(f"Error: {input_path}: {message or 'out of memory'}"), sys.stderr)
            continue
        report, messages = outcome
        for message in messages:
            tqdm.write(format_line(f"Warning: {input_path}: {message}"), sys.stderr)
        tqdm.write(json.dumps(report, default=lambda custom: custom.name) if as_json else format_report(report))
    sys.exit(int(has_failed))


@main.command()
@click.argument("denoiser_spec", metavar="NAME|FILE.py:FUNCTION")
@RANGE_OPTION
@click.option("--noisy", required=True, type=DIRECTORY, help="A directory of noisy images.")
@click.option("--clean", type=DIRECTORY, help="A directory of clean images with the same names.")
@click.option("--noise", default="gaussian", show_default=True, metavar="NAME")
@click.option("--metric", default="psnr", show_default=True, type=click.Choice(["psnr", "ssim"]))
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), metavar="FILE")
@click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
def adapt(
    denoiser_spec: str,
    ranges: tuple[str, ...],
    noisy: Path,
    clean: Path | None,
    noise: str,
    metric: str,
    output: Path,
    overwrite: bool,
) -> None:
    """Adapt the predictor to a denoiser from a few images, for `hyperdn denoise --predictor`."""
    import hyperdn_lib as hd
    from hyperdn_lib.cli import custom_denoiser

    handle_termination()
    try:
        if output.exists() and not overwrite:
            raise ValueError(f"{output} exists; pass --overwrite to replace it")
        denoiser = custom_denoiser.load_denoiser(denoiser_spec, ranges, {})
        ys, xs, skipped = custom_denoiser.read_pairs(noisy, clean)
        report_skipped(skipped)
        with warnings.catch_warnings(record=True) as caught:
            hd.adapt(denoiser, ys, xs, noise, metric=metric).save(output)
    except (ValueError, OSError) as error:
        raise click.ClickException(format_line(str(error))) from error
    for warning in caught:
        click.echo(f"Warning: {warning.message}", err=True)
    click.echo(format_line(f"{output} supports {denoiser.name} with {noise} noise"))
