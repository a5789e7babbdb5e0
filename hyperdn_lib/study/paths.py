"""Locations of the notebooks, the parameter files, the committed results and a run's output."""

import shutil
import subprocess
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]
INSTALLED_MATERIAL = PACKAGE_DIRECTORY / "material"  # in a wheel, holds a copy of MATERIAL_DIRECTORIES
MATERIAL_DIRECTORIES = ("notebooks", "params", "results/laptop")


def find_project_directory() -> Path:
    """Return the clone or student's copy that contains the working directory, else the package's own material."""
    for directory in (Path.cwd(), *Path.cwd().parents, PACKAGE_DIRECTORY.parent):
        if all((directory / name).exists() for name in (*MATERIAL_DIRECTORIES, "params/quick.yml")):
            return directory
    return INSTALLED_MATERIAL


def get_committed_directory() -> Path:
    """Return the directory of the committed `laptop` results."""
    return find_project_directory() / "results" / "laptop"


def get_results_directory() -> Path:
    """Return the parent of the default output directories. It is never inside an installed package."""
    project_directory = find_project_directory()
    return (Path.cwd() if project_directory == INSTALLED_MATERIAL else project_directory) / "results"


def run_git(*arguments: str) -> str:
    """Return the output of a git command in the repository that holds the package."""
    command = ["git", *arguments]
    return subprocess.run(command, cwd=PACKAGE_DIRECTORY.parent, capture_output=True, text=True).stdout.strip()


def get_git_commit() -> str:
    """Return the running code's commit, with "-edited" if it has local changes; "" for an installed package."""
    if not (PACKAGE_DIRECTORY.parent / ".git").exists() or not shutil.which("git"):
        return ""
    changes = run_git("status", "--porcelain", "hyperdn_lib", "notebooks", "params")
    return run_git("rev-parse", "HEAD") + ("-edited" if changes else "")


def copy_material(target_directory: Path) -> None:
    """Copy the notebooks, with the parameter files and committed results that they read, into `target_directory`."""
    source_directory = INSTALLED_MATERIAL if INSTALLED_MATERIAL.is_dir() else PACKAGE_DIRECTORY.parent
    for name in MATERIAL_DIRECTORIES:
        if (target_directory / name).exists():
            raise FileExistsError(f"{target_directory / name} exists and is not overwritten: choose another directory")
    ignore = shutil.ignore_patterns(".*", "__pycache__", "cache", "notebooks")
    for name in MATERIAL_DIRECTORIES:
        shutil.copytree(source_directory / name, target_directory / name, ignore=ignore, copy_function=shutil.copyfile)
