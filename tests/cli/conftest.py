import numpy as np
import pytest
from click.testing import CliRunner

from hyperdn_lib.cli import main


@pytest.fixture
def run_denoise(tmp_path, monkeypatch):
    """Run `hyperdn denoise` in an empty directory, with a fast denoiser, and check its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(input_path, output_path, *options, exit_code=0):
        arguments = ["denoise", input_path, "-o", output_path, "--denoiser", "l2-tv", "--noise", "gaussian", *options]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == exit_code, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def clean(photo):
    """64×96×3, uint8."""
    return np.rint(255 * photo[64:128, 64:160]).astype(np.uint8)


@pytest.fixture(scope="session")
def noisy(clean):
    return np.rint(clean + np.random.default_rng(0).normal(0, 20, clean.shape)).clip(0, 255).astype(np.uint8)
