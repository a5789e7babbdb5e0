"""The text that the commands print."""

from pathlib import Path
from typing import Any

import click


def format_line(text: str) -> str:
    """Join `text` into one line, and replace the bytes of file names that are not valid UTF-8."""
    return " ".join(click.format_filename(text).split())


def report_skipped(paths: list[Path]) -> None:
    for path in paths:
        reason = "a directory" if path.is_dir() else "hidden" if path.name.startswith(".") else "unknown format"
        click.echo(format_line(f"Skipped: {path}: {reason}"), err=True)


def flatten_list(value: Any) -> list[Any]:
    return [item for part in value for item in flatten_list(part)] if isinstance(value, list) else [value]


def summarise_values(value: Any) -> str:
    """Format a value or a nested list: the range of floats, and otherwise the distinct values."""
    items = [getattr(item, "name", item) for item in flatten_list(value) if item is not None]
    if not items or not all(isinstance(item, float) for item in items):
        return "/".join(dict.fromkeys(map(str, items)))
    return " to ".join(dict.fromkeys(f"{item:.4g}" for item in (min(items), max(items))))


def format_report(report: dict[str, Any]) -> str:
    """Format the report of `denoise_file` as one line."""
    noise, denoiser = summarise_values(report["noise"]), summarise_values(report["denoiser"])
    params = ", ".join(f"{name}={summarise_values(value)}" for name, value in report["params"].items())
    return format_line(f"{report['output']}: noise {noise}, denoiser {denoiser} ({params})".removesuffix(" ()"))
