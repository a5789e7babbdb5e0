"""`hyperdn reproduce` and its manifest, including runs from an installed wheel."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

from hyperdn_lib.cli import main
from hyperdn_lib.data import datasets
from hyperdn_lib.image.conversion import to_uint8
from hyperdn_lib.study import paths, profiles
from hyperdn_lib.study.reproduce import manifest, report, runner

SHRUNK_PAPER_PROFILE = """\
profile: paper
jobs: 1
labels: 4
large_labels: 4
large_size: 48
size: 32
extra_labels: 4
validation: 0.3
backbone: convnextv2_atto
pretrained: false
seeds: 1
epochs: 1
plus_seeds: 2
plus_epochs: 1
draws: 1
checks: 1
test_images: 2
test_size: 48
test_crop_size: 32
timing_images: 1
blind_images: 1
camera_pairs: bundled-pairs
mixed_labels: 4
variant_labels: 4
mixed_backbone: convnextv2_atto
mixed_epochs: 1
mixed_tests: 1
cnn_crops: 2
prior: shipped
shots: [1, 2]
shot_labels: 2
shot_size: 24
shot_epochs: 1
shot_tests: 1
made_up: 1
curve_points: 5
adapted_tests: 1
tuning_images: 1
dequip_size: 16
transfer_size: 32
transfer_shots: [1, 2]
transfer_seeds: 1
transfer_steps: 1
transfer_tests: 2
inverse_tests: 1
speed_shapes: [[16, 16], [32, 48]]
timing_seconds: 0.01
"""


def write_mock_datasets(root):
    """Write the paper's data sets in their real layouts, from small crops of the bundled photographs."""
    images = [to_uint8(crop.load_pixels()) for crop in datasets.sample_crops("bundled-train", 96, 100)]
    (root / "stl10").mkdir(parents=True)
    (root / "stl10" / "train_X.bin").write_bytes(b"".join(image.tobytes(order="F") for image in images[:4]))
    (root / "stl10" / "test_X.bin").write_bytes(images[-1].tobytes(order="F"))
    image_counts = {"wed/pristine_images": 4, "bsds500/val": 100, "cbsd68": 68, "kodak24": 24, "urban100": 100}
    for directory, image_count in (image_counts | {"bsds500/train": 200, "bsds500/test": 200}).items():
        (root / directory).mkdir(parents=True)
        for index, image in enumerate((2 * images)[:image_count]):
            Image.fromarray(image).save(root / directory / f"{Path(directory).name}{index:05}.bmp")


@pytest.fixture(scope="module")
def run_installed_command(tmp_path_factory):
    """Build a wheel, install it outside the checkout, and return a function that runs its `hyperdn` command."""
    directory = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory]
    subprocess.run(build, cwd=paths.find_project_directory(), check=True)
    install = [
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
        "--target",
        directory / "site",
        *directory.glob("*.whl"),
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert not list(directory.rglob("cache")) and not list(directory.rglob("ship.py"))

    def run_command(*arguments, cwd):
        environment = os.environ | {"PYTHONPATH": str(directory / "site")}
        command = [sys.executable, directory / "site/bin/hyperdn", *arguments]
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)

    return run_command


def test_wheel_runs_a_notebook_in_an_empty_directory(run_installed_command, tmp_path):
    process = run_installed_command("reproduce", "--only", "00", cwd=tmp_path)
    assert process.returncode == 0, process.stderr[-2000:]
    assert "Table 3: the gap" in (tmp_path / "results/quick/notebooks/00_overview.ipynb").read_text()


def append_reversed_cells(path):
    """Append the code cells in reverse order, except the parameter cell and the slow, independent timing cells."""
    notebook = nbformat.read(path, 4)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"][1:]
    notebook.cells += [
        nbformat.v4.new_code_cell(source) for source in sources[::-1] if "measure_interleaved(" not in source
    ]
    nbformat.write(notebook, path)


@pytest.mark.slow
def test_copied_notebooks_run_the_shrunk_paper_profile_with_every_cell_twice(
    run_installed_command, tmp_path, monkeypatch
):
    assert run_installed_command("notebooks", ".", cwd=tmp_path).returncode == 0
    for path in tmp_path.glob("notebooks/*.ipynb"):
        append_reversed_cells(path)
    second_copy = run_installed_command("notebooks", ".", cwd=tmp_path)
    assert second_copy.returncode == 1 and "exists" in second_copy.stderr
    write_mock_datasets(tmp_path / "data")
    monkeypatch.setenv("HYPERDN_DATA", str(tmp_path / "data"))
    (tmp_path / "shrunk.yml").write_text(SHRUNK_PAPER_PROFILE)
    originals = {path: path.read_bytes() for path in (tmp_path / "notebooks").glob("*.ipynb")}
    arguments = "--profile", "shrunk.yml", "--out", "my {results}", "--set", "rate=1e-3"
    process = run_installed_command("reproduce", *arguments, cwd=tmp_path)
    assert process.returncode == 0, process.stderr[-2000:]

    output_directory = tmp_path / "my {results}"
    run_manifest = json.loads((output_directory / "manifest.json").read_text())
    assert run_manifest["parameters"]["rate"] == 0.001 and len(run_manifest["notebooks"]) == len(originals)
    assert all(path.read_bytes() == original for path, original in originals.items())
    assert set(pd.read_csv(output_directory / "table4.csv")["dataset"]) == {"stl10", "wed"}
    assert all((output_directory / f"table{number}.csv").exists() for number in range(1, 10))
    assert all((output_directory / f"figure{number}.png").exists() for number in range(1, 7))
    assert all(any(output_directory.glob(f"09_*/review_figure{number}.png")) for number in range(1, 5))
    verdicts = report.load_verdicts(output_directory).query("claim.str.startswith('Table')")["verdict"]
    assert "does not hold" in verdicts.tolist()  # the networks are nearly untrained, and the rules must detect that
    for name in ("table2", "table3", "table5", "table9"):
        table = pd.read_csv(output_directory / f"{name}.csv")
        assert {"psnr", "gap_db", "std", "seeds", "images", "paper_gap_db"} <= set(table)
        assert not table.filter(["method", "dataset", "denoiser", "noise", "labels"]).duplicated().any()
        seed_count = 2 if name in ("table2", "table5") else 1  # `plus_seeds`, or else `seeds`
        assert table[table["method"].str.startswith("hyperdn+")]["seeds"].max() == seed_count
        assert name == "table5" or (table["gap_db"] > -0.05).all()  # Table 5 interpolates a five-point curve
    assert run_manifest["commit"] == "", "the notebooks imported the checkout, not the wheel"
    assert "Table 9: HyperDn leads SURE on kodak24" in (output_directory / "README.md").read_text()


def test_reproduce_does_not_overwrite_an_unrelated_readme(tmp_path):
    (tmp_path / "README.md").write_text("unrelated")
    result = CliRunner().invoke(main, ["reproduce", "--only", "01", "--out", str(tmp_path)])
    assert result.exit_code == 1 and (tmp_path / "README.md").read_text() == "unrelated"


def test_empty_manifest_is_rewritten(tmp_path):
    (tmp_path / "manifest.json").touch()
    manifest.update_manifest(tmp_path, profiles.load_profile(), "01", 2.0)
    assert json.loads((tmp_path / "manifest.json").read_text())["notebooks"]["01"]["seconds"] == 2


def test_manifest_keeps_the_hours_of_a_deleted_cache(tmp_path):
    ledger_directory = tmp_path / "cache/ledger/03"
    ledger_directory.mkdir(parents=True)
    (ledger_directory / "training-a").write_text("7200")
    manifest.update_manifest(tmp_path, profiles.load_profile(), "03", 0.0)
    shutil.rmtree(tmp_path / "cache")
    manifest.update_manifest(tmp_path, profiles.load_profile(), "00", 3600.0)
    assert json.loads((tmp_path / "manifest.json").read_text())["hours_at_most"] == 3


def test_notebook_runs_in_this_interpreter_whatever_its_kernel_and_path(tmp_path, monkeypatch):
    directory = tmp_path / "run {v2}"
    (directory / "notebooks").mkdir(parents=True)
    (tmp_path / "kernels/python3").mkdir(parents=True)
    kernel = {"argv": ["absent-python"], "display_name": "Another Python", "language": "python"}
    (tmp_path / "kernels/python3/kernel.json").write_text(json.dumps(kernel))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    notebook = nbformat.v4.new_notebook(metadata={"kernelspec": {"name": "conda-env-course", "display_name": "Course"}})
    notebook.cells = [nbformat.v4.new_code_cell("import sys; print(sys.prefix)")]
    nbformat.write(notebook, directory / "99_test.ipynb")
    runner.execute_notebook(directory / "99_test.ipynb", {"out": str(directory)}, progress=False)
    assert nbformat.read(directory / "notebooks/99_test.ipynb", 4).cells[-1].outputs[0].text.strip() == sys.prefix


@pytest.mark.slow
def test_shrunk_laptop_profile_runs_notebook_08(tmp_path, monkeypatch):
    write_mock_datasets(tmp_path / "data")
    monkeypatch.setenv("HYPERDN_DATA", str(tmp_path / "data"))
    settings = ["jobs=1", "size=32", "seeds=1", "checks=1", "validation=0.3", "pretrained=false", "mixed_epochs=1"]
    settings += ["mixed_labels=8", "ablation_labels=8", "ablation_seeds=1", "mixed_tests=2", "use_authors_files=false"]
    directory = runner.reproduce("laptop", ["08"], settings, tmp_path / "out")
    for name in ("table7", "table8"):
        table = pd.read_csv(directory / f"{name}.csv")
        assert "hyperdn" in set(table["method"]) and table["gap_db"].notna().all() and table["images"].eq(2).all()
