import warnings

import pytest

import hyperdn_lib as hd


@pytest.mark.parametrize(
    ("denoiser", "noise", "level", "inside", "outside"),
    [
        ("l2-tv-bregman", "gaussian", "sigma", (5 / 255, 50 / 255), (1 / 255, 110 / 255)),
        ("huber-tv-admm", "bw-impulse", "amount", (0.05, 0.3), (0.005, 0.7)),
        ("nll-tv", "poisson", "gain", (1 / 128, 1 / 2), (1e-4, 2)),
    ],
)
def test_hyperdn_warns_only_far_outside_training_range(denoiser, noise, level, inside, outside, photo):
    def predict(value, model):
        return hd.predict(hd.add_noise(photo[:96, :96], noise, 0, **{level: value}).image, denoiser, noise, model=model)

    for value in outside:
        with pytest.warns(UserWarning, match="far outside the model's training range") as records:
            predict(value, "hyperdn")
        assert records[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        for value, model in [*((value, "hyperdn") for value in inside), (outside[0], "hyperdn+")]:
            assert predict(value, model)["lam"] > 0
