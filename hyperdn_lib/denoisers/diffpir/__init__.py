"""DiffPIR: the sampler and a diffusion prior behind the `Denoiser` interface."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.denoisers.search_space import Hyperparameter, Params, validate_number
from hyperdn_lib.image.conversion import Array


class DiffPIR(Denoiser):
    """A denoiser whose parameter `lam` is the product λσ², or λ itself if a call also passes `sigma=`.

    A call may override `prior`, `zeta`, `skip` and `seed`.

    Parameters
    ----------
    prior : str, Path or priors.Prior
        "shipped", the name or directory of a diffusers model, or the checkpoint file of the paper's prior.
    zeta : float
        The fraction of each step's noise variance that is newly drawn, from 0 to 1.
    skip : bool
        Whether to omit the early steps that do not affect the result when `zeta` is 1.
    seed : int
        The seed of the sampler's noise.
    points : int
        The size of the search grid.
    name : str, optional
        The default is derived from `prior`.

    Examples
    --------
    >>> DiffPIR("google/ddpm-cifar10-32", zeta=0.9)
    Denoiser('diffpir-ddpm-cifar10-32': lam)
    """

    is_built_in = True

    def __init__(
        self,
        prior: Any = "shipped",
        zeta: float = 1.0,
        skip: bool = True,
        seed: int = 0,
        points: int = 9,
        name: str | None = None,
    ) -> None:
        name = name or ("diffpir" if prior == "shipped" else f"diffpir-{Path(str(prior)).stem}")
        lam = replace(Hyperparameter.from_bounds("lam", 2e-4, 0.4, points=points), noise_exponent=2)
        settings = {"prior": prior, "zeta": zeta, "skip": skip, "seed": seed}
        super().__init__(self.__call__, lam, name=name, terms=("l2", "diffpir"), settings=settings)
        self.solve_batch = self.sample_candidates
        path = Path(str(prior)).expanduser()
        self.prior_files = [path, *sorted(path.rglob("*.*"))] if path.exists() else []  # cache keys hash their content

    @cached_property
    def device(self) -> str:  # type: ignore[override]
        from hyperdn_lib.utils.devices import DEVICE  # torch is slow to import

        return DEVICE

    def sample_candidates(self, y: Array, candidates: Sequence[Params], **overrides: Any) -> Iterator[Array]:
        """Yield the denoised image for each candidate. `overrides` replace entries of `settings`."""
        from hyperdn_lib.denoisers.diffpir import priors, sampler  # torch is slow to import

        settings = self.settings | overrides
        if not 0 <= settings["zeta"] <= 1:
            raise ValueError(f"zeta must be between 0 and 1; got {settings['zeta']!r}")
        if not isinstance(settings["prior"], priors.Prior):
            settings["prior"] = priors.load_prior(str(settings["prior"]))
        return sampler.sample_images(y, [params["lam"] for params in candidates], **settings)

    def apply(self, y: Array, params: Params) -> Array:
        return next(self.sample_candidates(y, [params]))

    def __call__(self, y: Array, sigma: float = 1.0, **params: Any) -> Array:
        overrides = {key: params.pop(key) for key in self.settings if key in params}
        self.validate_params(params)
        validate_number("sigma", sigma)
        return next(self.sample_candidates(y, [{"lam": params["lam"] * sigma**2}], **overrides))
