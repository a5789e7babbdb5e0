"""Tuning: choosing the parameters for one image by minimising a risk estimate that needs no clean image."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hyperdn_lib.denoisers import get_denoiser
from hyperdn_lib.denoisers.base import BoundSolver, Denoiser, Params, validate_number
from hyperdn_lib.denoisers.search_space import SearchSpace
from hyperdn_lib.image.conversion import Array, to_numeric_array
from hyperdn_lib.image.intensity import UNIT_RANGE
from hyperdn_lib.image.regions import compute_noise_mask
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.noise.estimation import estimate_gain, estimate_sigma
from hyperdn_lib.noise.models import get_noise
from hyperdn_lib.search.grid import Optimum
from hyperdn_lib.search.maximise import maximise, search_beyond_bounds
from hyperdn_lib.search.risk_estimators import (
    GAUSSIAN_RISKS,
    RISK_METHODS,
    Risk,
    make_noise2noise_risk,
    make_poisson_r2r_risk,
)
from hyperdn_lib.utils.rng import make_rng

SOLVER_TOL = 1e-3  # during a search, and for the final image
OPTIMISERS = ("scipy", "gradient")
OPERATOR_REFUSALS = {
    "nac": "its loss rewards reproducing the noise of y, which inverting the operator amplifies",
    "nr2n": "its result extrapolates from the measurements, which are not an estimate of the image",
}


class Objective:
    """A risk as a function of the denoiser's search coordinates. `path` records each evaluation as (params, loss).

    With an operator, the risk compares the measurements of the denoiser's output.
    """

    def __init__(self, denoiser: Denoiser, risk: Risk, observed: Params) -> None:
        self.denoiser, self.risk, self.observed = denoiser, risk, observed
        self.path: list[tuple[Params, float]] = []

    @cached_property
    def solvers(self) -> list[BoundSolver]:
        return [self.denoiser.bind(image, **self.observed) for image in self.risk.inputs]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the bound solvers, which are closures."""
        return {name: value for name, value in vars(self).items() if name != "solvers"}

    def __call__(self, point: Array) -> float:
        params = self.denoiser.space.decode_point(point)
        outputs = [self.denoiser.measure(solver(params, SOLVER_TOL)) for solver in self.solvers]
        self.path.append((params, float(self.risk.compute_loss(*outputs, *self.risk.references))))
        return self.path[-1][1]

    def compute_score_and_gradient(self, point: Array) -> tuple[float, Array]:
        """Return the negative loss and its gradient, by automatic differentiation through the denoiser."""
        import torch

        from hyperdn_lib.utils.devices import use_full_precision

        decode_point = self.denoiser.space.decode_point
        with use_full_precision(enable_grad=True):
            coordinates = torch.tensor(point, dtype=torch.float32, requires_grad=True)
            params = decode_point(coordinates)
            outputs = [self.denoiser.function(torch.tensor(image), **params) for image in self.risk.inputs]
            if self.denoiser.operator:
                outputs = list(map(self.denoiser.operator.apply_to_tensor, outputs))
            loss = self.risk.compute_loss(*outputs, *map(torch.tensor, self.risk.references))
            gradient = torch.autograd.grad(loss, coordinates)[0].numpy() if loss.requires_grad else np.array(np.nan)
        if not np.isfinite(gradient).all():
            raise ValueError(f"{self.denoiser.name} has no finite gradient at {decode_point(point)}")
        self.path.append((decode_point(point), loss.item()))
        return -loss.item(), -gradient

    def get_best_step(self) -> tuple[Params, float]:
        return min(self.path, key=lambda step: step[1])


@dataclass(frozen=True)
class TuneResult:
    """The tuned parameters, and the denoised `image`, which is computed at its first access."""

    params: dict[str, Any]
    calls: int  # the number of denoiser calls that the search made
    objective: Objective = field(repr=False)  # of the first frame
    compute_image: Callable[[], Array] = field(repr=False)

    @cached_property
    def image(self) -> Array:
        return self.compute_image()


def make_objective(
    y: Array,
    denoiser: Denoiser,
    method: str,
    noise: str | Noise = "gaussian",
    sigma: float | None = None,
    gain: float | None = None,
    second: ArrayLike | None = None,
    seed: int = 0,
    **options: Any,
) -> Objective:
    """Validate the assumptions of `method`, and return its risk on `y`. The arguments are those of `hd.tune`."""
    if method not in RISK_METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(RISK_METHODS)}")
    noise = get_noise(noise)
    if noise.has_impulses:
        raise ValueError(f"method={method!r} assumes noise of zero mean, which excludes impulse noise. Use hd.predict.")
    if (second is None) == (method == "n2n"):
        raise ValueError("method='n2n', and no other method, needs a second shot of the same scene as second=")
    for name, value in {"sigma": sigma, "gain": gain, **options}.items():
        if value is not None and name in ("sigma", "gain", "alpha", "draws"):
            validate_number(name, value)
    if denoiser.operator and (reason := OPERATOR_REFUSALS.get(method)):
        raise ValueError(f"method={method!r} does not support an operator: {reason}. Use 'sure' or 'r2r'.")
    if denoiser.operator and second is None and (gain if noise.has_poisson else sigma) is None:
        remedy = f"Pass {'gain' if noise.has_poisson else 'sigma'}=, or a second shot with method='n2n'."
        denoiser.operator.require_estimable_noise(denoiser.find_image_shape(y), remedy)
        sigma = max(denoiser.operator.estimate_sigma(y, denoiser.find_image_shape(y)), 1e-4)
    rng, observed = make_rng("tune", seed), {}
    # In an image, constant regions such as borders hold no noise.
    make_noise_mask = (lambda *arguments: 1.0) if denoiser.operator else compute_noise_mask
    if noise.has_poisson:
        observed = estimate_gain(np.atleast_2d(y), read_noise=noise.has_gaussian) | ({"gain": gain} if gain else {})
    if second is not None:
        if (second_image := UNIT_RANGE.normalise(to_numeric_array(second))).shape != y.shape:
            raise ValueError(f"y and second differ in shape: {y.shape} and {second_image.shape}")
        risk = make_noise2noise_risk(y, second_image, **options)
    elif noise.is_white_gaussian:
        if sigma and sigma > 2 * max(np.ptp(y), 0.5):
            raise ValueError("sigma exceeds the range of y. Integer images are on the 0–1 scale, where 25 is 25/255.")
        noise_level = (sigma or max(estimate_sigma(y), 1e-4)) * make_noise_mask(y)
        risk = GAUSSIAN_RISKS[method](y, noise_level, rng, **options)
    elif method == "r2r" and noise.is_pure_poisson:
        risk = make_poisson_r2r_risk(y, observed["gain"], make_noise_mask(y, noise), rng, **options)
    else:
        raise ValueError(
            f"method={method!r} assumes Gaussian noise; got noise={noise.key!r}. "
            "'r2r' also supports 'poisson', and 'n2n' supports any noise of zero mean."
        )
    if denoiser.needs_gain and not observed:
        raise ValueError(f"{denoiser.name} models photon counts. Pass noise='poisson', or use an L2 denoiser.")
    return Objective(denoiser, risk, observed if denoiser.needs_gain else {})


def tune_normalised(
    y: ArrayLike,
    denoiser: str | Denoiser,
    method: str = "r2r",
    *,
    optimiser: str = "scipy",
    start: Params | None = None,
    expand_bounds: bool = False,
    **options: Any,
) -> TuneResult:
    """`hd.tune` for one frame on 0–1 with white noise.

    The search stays within the denoiser's ranges unless `expand_bounds` is set.
    """
    if optimiser not in OPTIMISERS:
        raise ValueError(f"unknown optimiser {optimiser!r}; choose from {', '.join(OPTIMISERS)}")
    denoiser = get_denoiser(denoiser)
    objective, space = (
        make_objective(UNIT_RANGE.normalise(to_numeric_array(y)).copy(), denoiser, method, **options),
        denoiser.space,
    )
    if start is not None:
        denoiser.validate_params({name: value for name, value in start.items() if name not in objective.observed})
    if optimiser == "gradient" and not space.continuous_mask.all():
        raise ValueError("integer and categorical parameters have no gradient. Use optimiser='scipy'.")
    if optimiser == "gradient" and not denoiser.differentiable:
        raise ValueError(f"{denoiser.name} is not written in torch (differentiable=True). Use optimiser='scipy'.")
    run_search = partial(
        maximise,
        lambda point: -objective(point),
        method="scipy",
        ignore_budget=denoiser.is_built_in,
        score_and_gradient=objective.compute_score_and_gradient if optimiser == "gradient" else None,
    )

    def search_again(expanded_space: SearchSpace, previous: Optimum) -> Optimum | None:
        run_search(expanded_space, start=previous.point if optimiser == "gradient" or len(space.axes) > 1 else None)
        params, loss = objective.get_best_step()
        has_improved = -loss > previous.score + 1e-3 * abs(previous.score)
        return Optimum(space.encode_params(params), -loss) if has_improved else None

    run_search(space, start=None if start is None else np.clip(space.encode_params(start), space.lower, space.upper))
    params, loss = objective.get_best_step()
    if expand_bounds:
        best = search_beyond_bounds(denoiser, Optimum(space.encode_params(params), -loss), search_again)
        params = space.decode_point(best.point)
    params = params | objective.observed
    denoise = partial(denoiser.solve_to_tolerance, params=params, tol=SOLVER_TOL / objective.risk.amplification)
    compute_image = partial(objective.risk.reconstruct_image, denoise)
    return TuneResult(params, len(objective.path) * len(objective.risk.inputs), objective, compute_image)
