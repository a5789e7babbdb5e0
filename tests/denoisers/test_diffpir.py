import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hyperdn_lib as hd
from hyperdn_lib.denoisers.diffpir import DiffPIR, priors, sampler
from tools import prior_training

VARIANCE = 0.01
# The exact posterior mean for pixels drawn from N(0, VARIANCE).
GAUSSIAN_PRIOR = priors.Prior(lambda x, sigma: x * VARIANCE / (VARIANCE + sigma**2))


@pytest.fixture(scope="module")
def noisy(crop):
    return hd.add_noise(crop, "gaussian", 0, sigma=0.1).image


@pytest.mark.parametrize("zeta", [1, 0.4])
def test_gaussian_prior_moments_match_ddpm_recursion(zeta):
    """With this prior every step is linear, so the test tracks the coefficients of y and of each noise draw."""
    y, weight = 0.2, 0.04
    alphas = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    timesteps = [999 - int(s**0.5) for s in np.linspace(0, 1000**2, 100)][:-1] + [0]
    assert timesteps[:3] + timesteps[-2:] == [999, 899, 857, 5, 0] and sampler.TIMESTEPS.tolist() == timesteps
    alphas = alphas[timesteps]
    data, *draws = np.eye(102)
    x = alphas[0] ** 0.5 * y * data + (1 - alphas[0]) ** 0.5 * draws[0]
    for alpha, next_alpha, draw in zip(alphas[:-1], alphas[1:], draws[1:-1], strict=True):
        tau = weight * alpha / (1 - alpha)
        x0 = (y * data + tau * alpha**0.5 * VARIANCE / (alpha * VARIANCE + 1 - alpha) * x) / (1 + tau)
        implied = (x - alpha**0.5 * x0) / (1 - alpha) ** 0.5
        x = next_alpha**0.5 * x0 + (1 - next_alpha) ** 0.5 * ((1 - zeta) ** 0.5 * implied + zeta**0.5 * draw)
    x *= alphas[-1] ** 0.5 * VARIANCE / (alphas[-1] * VARIANCE + 1 - alphas[-1])  # the last step only denoises
    u = (
        2
        * hd.solve(
            np.full((64, 64, 3), (y + 1) / 2), "diffpir", lam=weight, prior=GAUSSIAN_PRIOR, zeta=zeta, skip=False
        )
        - 1
    )
    assert u.mean() == pytest.approx(x[0], abs=0.002) and u.std() == pytest.approx(np.linalg.norm(x[1:]), rel=0.03)


def test_batch_matches_individual_solves(noisy):
    candidates = [{"lam": lam} for lam in (0.1, 0.002, 0.02)]
    for params, u in zip(candidates, DiffPIR().solve_batch(noisy, candidates), strict=True):
        np.testing.assert_allclose(u, hd.solve(noisy, "diffpir", **params), atol=1e-4)


@pytest.mark.parametrize("sigma", [0.012, 0.02, 0.1])
def test_skip_halves_step_count_and_preserves_psnr(sigma, photo):
    x = photo[:64, :64]
    y = hd.add_noise(x, "gaussian", 0, sigma=sigma).image
    skipped_psnr, full_psnr = (
        hd.psnr(hd.solve(y, "diffpir", lam=1.5, sigma=sigma, skip=skip), x) for skip in (True, False)
    )
    assert abs(skipped_psnr - full_psnr) < 0.01 and sampler.find_first_step(0.04) > sampler.STEP_COUNT / 2


@pytest.mark.parametrize(("is_grey", "min_gain_db"), [(False, 1.5), (True, 0)])
def test_bundled_prior_with_prediction_beats_tv_oracle(is_grey, min_gain_db, photo):
    x = photo[64:192, 64:192].mean(axis=2) if is_grey else photo[64:192, 64:192]
    y = hd.add_noise(x, "gaussian", 0, sigma=0.1).image
    assert hd.psnr(hd.solve(y, "diffpir", **hd.predict(y, "diffpir")), x) > hd.oracle(y, x, "l2-tv").psnr + min_gain_db


@settings(max_examples=12)
@given(st.integers(5, 21), st.integers(1, 21), st.sampled_from([(), (1,), (2,), (3,), (4,)]))
def test_any_shape_is_preserved_and_constant_image_is_unchanged(height, width, channels):
    u = hd.solve(np.full((height, width, *channels), 0.4), "diffpir", lam=0.002)
    assert u.shape == (height, width, *channels) and np.abs(u - 0.4).max() < 0.03


def test_tiled_prior_matches_single_tile(photo):
    single_tile, x = (
        priors.load_prior(),
        torch.tensor(hd.add_noise(photo[:203, :150], "gaussian", 0, sigma=0.1).image * 2 - 1),
    )
    with torch.no_grad():
        a, b = (
            prior(x.permute(2, 0, 1)[None], 0.2)
            for prior in (single_tile, priors.Prior(single_tile.estimate, 8, max_tile_size=128))
        )
    assert (a - b).abs().max() < 0.02


def test_result_is_invariant_to_intensity_scale(noisy):
    a, b = (hd.denoise(noisy * scale, "diffpir", "gaussian").image / scale for scale in (1, 255))
    np.testing.assert_allclose(a, b, atol=1 / 255)  # allows for bfloat16 rounding


@pytest.mark.slow
def test_diffusers_prior_by_name_increases_psnr(crop, noisy):
    x, y = crop[:29, :32], noisy[:29, :32]
    assert hd.psnr(hd.solve(y, "diffpir", lam=4, sigma=0.1, prior="google/ddpm-cifar10-32"), x) > hd.psnr(y, x) + 4


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_diffusers_directory_matches_scheduler_estimate(prediction_type, tmp_path):
    from diffusers import DDPMPipeline, DDPMScheduler, ScoreSdeVeScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = UNet2DModel(8, block_out_channels=(8, 8), norm_num_groups=4, **blocks).eval()
    scheduler = DDPMScheduler(
        500, beta_schedule="squaredcos_cap_v2", prediction_type=prediction_type, clip_sample=False
    )
    DDPMPipeline(unet, scheduler).save_pretrained(tmp_path)
    x, alpha = torch.randn(1, 3, 8, 8), float(scheduler.alphas_cumprod[100])
    with torch.no_grad():
        expected = scheduler.step(unet(x, 100).sample, 100, x).pred_original_sample
        actual = priors.load_prior(str(tmp_path))(x / alpha**0.5, ((1 - alpha) / alpha) ** 0.5)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    ScoreSdeVeScheduler().save_pretrained(tmp_path / "scheduler")
    with pytest.raises(ValueError, match="has a ScoreSdeVeScheduler"):
        priors.load_diffusers_prior(str(tmp_path))


@pytest.mark.slow
def test_checkpoint_matches_deepinv_estimate(tmp_path):
    from deepinv.models import DiffUNet

    network = DiffUNet(pretrained=None).eval()
    torch.nn.init.normal_(network.out[-1].weight, std=0.02)
    # OpenAI's file has only these keys.
    openai_prefixes = ("time_embed.", "input_blocks.", "middle_block.", "output_blocks.", "out.")
    weights = {name: value for name, value in network.state_dict().items() if name.startswith(openai_prefixes)}
    assert len(weights) == len(network.state_dict()) - 2
    torch.save(weights, tmp_path / "model.pt")
    x, sigma = torch.randn(1, 3, 32, 32), float(priors.compute_sigmas(priors.ALPHA_BARS)[80])
    with torch.no_grad():
        noise = network(x * priors.ALPHA_BARS[80] ** 0.5, torch.tensor([80]), type_t="timestep")[:, :3]
        actual = priors.load_prior.__wrapped__(str(tmp_path / "model.pt"))(x, sigma)
    assert noise.std() > 0.01
    torch.testing.assert_close(actual, x - sigma * noise, atol=1e-4, rtol=1e-4)


def test_checkpoint_with_pickled_code_raises_without_running_it(tmp_path, noisy):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"input_blocks.0.0.weight": Payload()}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="plain weights"):
        hd.solve(noisy, "diffpir", lam=0.04, prior=tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_invalid_arguments_raise(tmp_path, noisy):
    with pytest.raises(ValueError, match="zeta"):
        hd.solve(noisy, "diffpir", lam=0.04, zeta=2)
    with pytest.raises(ValueError, match="not a checkpoint file, or a diffusers model"):
        hd.solve(noisy, "diffpir", lam=0.04, prior=tmp_path)
    with pytest.raises(FileNotFoundError, match="absent.pt"):
        hd.solve(noisy, "diffpir", lam=0.04, prior=tmp_path / "absent.pt")


@pytest.mark.slow
def test_prior_training_increases_psnr_and_resumes(tmp_path, crop, noisy):
    first = prior_training.train_prior("bundled-train", 60, tmp_path)
    resumed = prior_training.train_prior("bundled-train", 60, tmp_path)
    with torch.no_grad():
        a, b = (
            network(torch.tensor(2 * noisy - 1).permute(2, 0, 1)[None], torch.tensor([0.2]))
            for network in (first, resumed)
        )
    assert torch.equal(a, b) and hd.psnr((a[0].permute(1, 2, 0).numpy() + 1) / 2, crop) > hd.psnr(noisy, crop) + 2
    assert len(list(tmp_path.iterdir())) == 1


def test_last_step_returns_the_prior_estimate(noisy):
    constant = priors.Prior(lambda x, sigma: torch.full_like(x, 0.2))
    np.testing.assert_allclose(hd.solve(noisy, "diffpir", lam=1e-4, prior=constant), 0.6, atol=1e-6)
