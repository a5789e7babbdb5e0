"""The public functions. Each splits its input into frames, maps them to 0–1, and calls the package that does the work.

Those packages are imported inside the functions, so that `solve` and `oracle` do not load torch.
"""

from __future__ import annotations  # lets inspect.signature work without the imports under TYPE_CHECKING

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hyperdn_lib.denoisers import DENOISERS, get_denoiser, solve_frame
from hyperdn_lib.denoisers.base import Denoiser, Params
from hyperdn_lib.image.axes import ChannelAxis, ImageStack
from hyperdn_lib.image.conversion import Array, to_finite_float, to_numeric_array
from hyperdn_lib.image.frames import Frame, iterate_frames
from hyperdn_lib.image.intensity import UNIT_RANGE, IntensityRange
from hyperdn_lib.image.metrics import Metric, get_metric_name, psnr, resolve_metric
from hyperdn_lib.image.parallel_frames import choose_process_count, map_frames, map_frames_in_processes
from hyperdn_lib.image.regions import is_thin
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.noise.models import GAUSSIAN, get_noise

if TYPE_CHECKING:
    from hyperdn_lib.blind.denoising import DenoiseResult
    from hyperdn_lib.inference.predictor import Predictor
    from hyperdn_lib.search.oracle import OracleResult
    from hyperdn_lib.search.tuning import TuneResult


def solve(y: ArrayLike, denoiser: Any, /, *, channel_axis: ChannelAxis = "auto", **params: Any) -> Array:
    """Denoise an image with the given parameters.

    Parameters
    ----------
    y : array or tensor
        The noisy image, or a stack of frames. For a denoiser with an operator, the measurements.
    denoiser : str or Denoiser
        The name of a built-in denoiser, a `Denoiser`, or "none".
    channel_axis : int, None or "auto"
        The axis of the channels, or None if there are none. Any further leading axes index frames.
    **params
        The denoiser's parameters. A list holds one value for each frame.
        `black` and `white` are the intensities that are mapped to 0 and 1 for the denoiser.
        Samples equal to `nodata` are neither read nor changed. `blend` multiplies the change that the denoiser makes.
        For TV and TGV, `tol` is the target RMS distance to the minimiser, and `iterations` fixes the iteration count
        instead. The NLL denoisers also take `gain` and `read_noise`.

    Returns
    -------
    array or tensor
        The denoised image: on 0–1 if `y` holds unsigned integers, and in the units of `y` otherwise.

    Examples
    --------
    >>> import hyperdn_lib as hd
    >>> hd.solve([[1.0, 0.0], [0.0, 1.0]], "l2-tv", lam=10.0).round(2).tolist()
    [[0.5, 0.5], [0.5, 0.5]]
    """
    stack = denoiser.make_stack(y, channel_axis) if isinstance(denoiser, Denoiser) else ImageStack(y, channel_axis)
    denoisers = [each.get("denoiser") for each in stack.scatter_params({"denoiser": denoiser})]
    thread_safe = [key for name, item in DENOISERS.items() if item.is_thread_safe for key in (name, item)]
    use_threads = all(item in thread_safe for item in denoisers)
    frame_params = stack.scatter_params(params)
    return stack.assemble(map_frames(solve_frame, stack.frames, denoisers, frame_params, use_threads=use_threads))


def oracle(
    y: ArrayLike,
    x: ArrayLike,
    denoiser: str | Denoiser,
    *,
    metric: str | Metric = "psnr",
    method: str = "newton",
    tol: float = 1e-3,
    precision: float = 0.003,
    channel_axis: ChannelAxis = "auto",
    **observed: float,
) -> OracleResult:
    """Find the parameters that bring a noisy image closest to its clean version.

    Parameters
    ----------
    y, x : array or tensor
        The noisy image and the clean image. For a denoiser with an operator, `y` holds the measurements.
    denoiser : str or Denoiser
        The name of a built-in denoiser, or a `Denoiser`.
    metric : "psnr", "ssim" or callable
        The score to maximise. A function has the signature `f(estimate, clean)`.
    method : "newton" or "grid"
        Both first evaluate the denoiser's grid. "newton" then runs a trust-region search from the peak of a spline
        through those values, and "grid" refines the grid as the paper does.
    tol : float
        The solver's tolerance near the optimum.
    precision : float
        The precision in dB at which "newton" stops.
    channel_axis : int, None or "auto"
        As in `solve`. Each frame gets its own parameters.
    **observed
        `gain` and `read_noise`, for the NLL denoisers.

    Returns
    -------
    OracleResult
        `params`, which include `observed` and can be passed to `solve`; their `psnr`, and their `score` by `metric`;
        and the `surface` of scores on the `grid`.

    Examples
    --------
    >>> import numpy as np, hyperdn_lib as hd
    >>> x = np.tri(32) / 2
    >>> y = x + np.random.default_rng(0).normal(0, 0.1, x.shape)
    >>> round(hd.oracle(y, x, "l2-tv").params["lam"], 1)
    0.1
    """
    denoiser, metric_function = get_denoiser(denoiser), resolve_metric(metric)
    stack = denoiser.make_stack(y, channel_axis)
    results = [
        _find_frame_oracle(frame, denoiser, metric_function, observed, method=method, tol=tol, precision=precision)
        for frame in iterate_frames(stack, allow_offset=not denoiser.needs_gain, reference=to_numeric_array(x))
    ]
    first = replace(results[0], metric=get_metric_name(metric))
    if not stack.leading_shape and not stack.has_alpha:
        return first
    params = stack.gather_params([result.params for result in results])
    stack_psnr = psnr(solve(y, denoiser, channel_axis=channel_axis, **params), x)
    score = float(np.mean([result.score for result in results])) if metric_function else stack_psnr
    surfaces = np.reshape([result.surface for result in results], (*stack.leading_shape, *first.surface.shape))
    return replace(first, params=params, psnr=stack_psnr, surface=surfaces, score=score)


def _find_frame_oracle(
    frame: Frame, denoiser: Denoiser, metric_function: Metric | None, observed: Params, **options: Any
) -> OracleResult:
    from hyperdn_lib.search.oracle import search_oracle

    intensity_range = frame.intensity_range
    result = search_oracle(
        frame.normalised,
        frame.normalised_reference,
        denoiser,
        observed=denoiser.rescale_params(observed, 1 / intensity_range.span),
        expand_bounds=True,
        # A user's metric receives images in the user's units.
        metric_function=metric_function
        and (lambda u, _: metric_function(intensity_range.denormalise(u), to_finite_float(frame.reference))),
        **options,
    )
    if intensity_range == UNIT_RANGE:
        return result
    # The search measured PSNR in the noisy image's range, but `psnr` takes its range from the clean image.
    params = denoiser.denormalise_params(result.params, intensity_range) | observed
    frame_psnr = psnr(solve_frame(frame.pixels, denoiser, params), frame.reference)
    offset = 0 if metric_function else frame_psnr - result.psnr
    return replace(result, params=params, psnr=frame_psnr, surface=result.surface + offset, score=result.score + offset)


def predict(
    y: ArrayLike,
    denoiser: str | Denoiser,
    noise: str | Noise = "gaussian",
    gain: float | None = None,
    read_noise: float | None = None,
    *,
    model: str = "hyperdn+",
    channel_axis: ChannelAxis = "auto",
) -> dict[str, Any]:
    """Predict a denoiser's parameters with a pretrained network.

    Parameters
    ----------
    y : array or tensor
        The noisy image.
    denoiser : str or Denoiser
        A built-in denoiser. `adapt` extends a predictor to other denoisers.
    noise : str or Noise
        The noise in `y`, such as "gaussian" or "bw-impulse".
    gain, read_noise : float, optional
        The camera's levels in the units of `y`, for the NLL denoisers. They are estimated by default.
    model : "hyperdn+", "hyperdn" or "hyperdn-authors"
        "hyperdn" is the paper's method, which supports only the paper's solvers. "hyperdn-authors" is the checkpoint
        that the paper's authors published, for those solvers except NLL. It is downloaded at its first use (11 MB).
    channel_axis : int, None or "auto"
        As in `solve`.

    Returns
    -------
    dict
        The parameters for `solve(y, denoiser, **params)`. For a stack, each value is a list.

    Examples
    --------
    >>> import numpy as np, hyperdn_lib as hd
    >>> y = np.tri(64) / 2 + np.random.default_rng(0).normal(0, 0.1, (64, 64))
    >>> round(hd.predict(y, "l2-tv")["lam"], 1), round(hd.predict(255 * y, "l2-tv")["lam"] / 255, 1)
    (0.1, 0.1)
    """
    from hyperdn_lib.blind.prediction import extend_to_weak_noise, predict_colour_denoiser
    from hyperdn_lib.inference.predictor import load_pretrained

    denoiser, noise, stack = get_denoiser(denoiser), get_noise(noise), ImageStack(y, channel_axis)
    if model == "hyperdn+" and denoiser.has_chroma_weight and noise.is_built_in and not noise.is_absent:
        return stack.gather_params([predict_colour_denoiser(frame, denoiser, noise.key) for frame in stack.frames])
    params = load_pretrained(model).predict(y, denoiser, noise, gain, read_noise, channel_axis=channel_axis)
    if is_thin(stack.frames[0]) and noise.is_white_gaussian:  # the networks were not trained on strips of a few rows
        return tune(y, denoiser, "sure", channel_axis=channel_axis).params
    if model != "hyperdn+" or not noise.is_white_gaussian:
        return params
    predict_normalised = partial(load_pretrained().predict_normalised, denoiser=denoiser, noise=noise)
    frames = zip(stack.frames, stack.scatter_params(params), strict=True)
    return stack.gather_params(
        [extend_to_weak_noise(frame, denoiser, each, predict_normalised) for frame, each in frames]
    )


def tune(
    y: ArrayLike,
    denoiser: str | Denoiser,
    method: str = "r2r",
    *,
    optimiser: str = "scipy",
    start: dict[str, Any] | None = None,
    channel_axis: ChannelAxis = "auto",
    **options: Any,
) -> TuneResult:
    """Choose a denoiser's parameters from the noisy image alone, by minimising an estimate of the squared error.

    Parameters
    ----------
    y : array or tensor
        The noisy image.
    denoiser : str or Denoiser
        The name of a built-in denoiser, or a `Denoiser`.
    method : "r2r", "sure", "nac", "nr2n" or "n2n"
        The risk estimator. All but "n2n" assume white noise. For a denoiser with an operator, `y` holds the
        measurements, and the risk is estimated on them.
    optimiser : "scipy" or "gradient"
        "gradient" requires a differentiable denoiser.
    start : dict, optional
        Initial parameters, such as a prediction. They make the search local, and so shorter.
    channel_axis : int, None or "auto"
        As in `solve`. Each frame is tuned separately.
    **options
        `noise`, if it is not "gaussian"; its level `sigma` or `gain` in the units of `y`, which is estimated by
        default; `second`, another shot of the scene, for "n2n"; and the estimator's `seed`, `alpha` and `draws`.

    Returns
    -------
    TuneResult
        The `params` for `solve`, the denoised `image`, and the number of denoiser `calls` that the search made.

    Examples
    --------
    >>> import numpy as np, hyperdn_lib as hd
    >>> y = np.tri(32) / 2 + np.random.default_rng(0).normal(0, 0.1, (32, 32))
    >>> round(hd.tune(y, "l2-tv", "sure", sigma=0.1).params["lam"], 1)
    0.1
    """
    denoiser = get_denoiser(denoiser)
    stack = denoiser.make_stack(y, channel_axis)
    if options.pop("metric", "psnr") != "psnr":
        raise ValueError("a metric other than PSNR needs clean images. Use hd.oracle or hd.adapt.")
    options["noise"] = get_noise(options.get("noise", "gaussian"))
    frames = iterate_frames(stack, noise=options["noise"], reference=options.pop("second", None))
    results, intensity_ranges = [], []
    for frame, frame_start in zip(frames, stack.scatter_params(start or {}), strict=True):
        results.append(_tune_frame(frame, denoiser, method, optimiser, frame_start, options))
        intensity_ranges.append(frame.intensity_range)
    return replace(
        results[0],
        params=stack.gather_params([result.params for result in results]),
        calls=sum(result.calls for result in results),
        compute_image=partial(_assemble_tuned_image, stack, results, intensity_ranges),
    )


def _tune_frame(
    frame: Frame, denoiser: Denoiser, method: str, optimiser: str, start: Params, options: dict[str, Any]
) -> TuneResult:
    """The result's `params` are in the frame's units, and its `image` is on 0–1."""
    from hyperdn_lib.blind.denoising import estimate_clean_if_correlated
    from hyperdn_lib.search.tuning import make_objective, tune_normalised

    y, span = frame.normalised, frame.intensity_range.span
    may_be_correlated = options["noise"].is_white_gaussian or options["noise"].is_correlated
    options = options | {name: options[name] / span for name in ("sigma", "gain") if options.get(name)}
    if frame.reference is not None:
        options["second"] = frame.normalised_reference
    elif may_be_correlated and not denoiser.operator and (estimate := estimate_clean_if_correlated(y)) is not None:
        options["noise"] = GAUSSIAN
        make_objective(y, denoiser, method, **options)  # validates the arguments
        problem = f"the noise is correlated between pixels, but method={method!r} assumes white noise"
        warnings.warn(f"{problem}. The parameters are fitted to the result of hd.denoise instead.", stacklevel=3)
        method, options = "n2n", {"second": estimate}
    if start:
        start, start_range = denoiser.normalise_params(start)
        start = denoiser.rescale_params(start, start_range.span / span)
    result = tune_normalised(
        y, denoiser, method, optimiser=optimiser, start=start or None, expand_bounds=True, **options
    )
    return replace(result, params=denoiser.denormalise_params(result.params, frame.intensity_range))


def _assemble_tuned_image(stack: ImageStack, results: list[TuneResult], ranges: list[IntensityRange]) -> Array:
    return stack.assemble(map(IntensityRange.denormalise, ranges, (result.image for result in results), strict=True))


def denoise(
    y: ArrayLike,
    denoiser: str | Denoiser = "auto",
    noise: str | Noise = "auto",
    predictor: Predictor | None = None,
    *,
    strength: float = 1,
    channel_axis: ChannelAxis = "auto",
) -> DenoiseResult:
    """Denoise an image without parameters: find its valid pixels, remove any impulses, and run `mapped-tv`.

    Parameters
    ----------
    y : array or tensor
        The noisy image.
    denoiser : str or Denoiser
        Another denoiser, whose parameters are then fitted to the result of `mapped-tv`.
    noise : str or Noise
        The noise, if it is known. It decides whether impulses are removed, and "none" returns `y`.
    predictor : Predictor, optional
        Predicts the parameters instead of the pretrained networks.
    strength : float
        Multiplies the regularisation weight. 0 returns `y`, and 1 aims at the highest PSNR.
    channel_axis : int, None or "auto"
        As in `solve`. Each frame gets its own parameters, and so does each channel that is not a colour.

    Returns
    -------
    DenoiseResult
        The denoised `image`, in the same units as from `solve`; the `noise`, `denoiser` and `params` that were
        chosen; and the regularisation `weights` of each pixel.

    Examples
    --------
    >>> import numpy as np, hyperdn_lib as hd
    >>> y = np.tri(64) / 2 + np.random.default_rng(0).normal(0.2, 0.05, (64, 64))
    >>> hd.denoise(y).denoiser
    'mapped-tv'
    """
    from hyperdn_lib.blind.denoising import DenoiseResult, denoise_frame, merge_choices

    stack, fixed_denoiser = ImageStack(y, channel_axis), None if denoiser == "auto" else get_denoiser(denoiser)
    if fixed_denoiser and fixed_denoiser.operator:
        raise ValueError(f"hd.denoise does not support the operator of {fixed_denoiser.name}. Use hd.tune or hd.adapt.")
    if noise != "auto":
        noise = predictor.resolve_noise(noise) if predictor else get_noise(noise)
        if not noise.is_built_in and not (predictor and noise.key in predictor.noises):
            raise ValueError(f"noise={noise!r} needs a predictor= that supports it, such as one from hd.adapt")
    choices, weight_maps = [], []
    process_frame = partial(
        denoise_frame, denoiser=fixed_denoiser, noise=str(noise), predictor=predictor, strength=strength
    )
    if predictor is None and fixed_denoiser is None and (process_count := choose_process_count(stack.frames)) > 1:
        results = map_frames_in_processes(process_frame, stack.frames, process_count)
    else:
        use_threads = predictor is None and (fixed_denoiser is None or fixed_denoiser.is_thread_safe)
        results = map_frames(process_frame, stack.frames, use_threads=use_threads)

    def record_choice(result: DenoiseResult) -> Array:
        choices.append({"noise": result.noise, "denoiser": result.denoiser, "params": result.params})
        weight_maps.append(result.weights)
        return result.image

    image = stack.assemble(map(record_choice, results))
    if not stack.leading_shape:
        return DenoiseResult(image, **choices[0], weights=stack.convert_like_input(weight_maps[0]))
    weights = np.reshape(weight_maps, (*stack.leading_shape, *weight_maps[0].shape))
    return DenoiseResult(image, **merge_choices(choices), weights=stack.convert_like_input(weights))


def adapt(
    denoiser: str | Denoiser,
    noisy: Sequence[ArrayLike],
    clean: Sequence[ArrayLike] | None = None,
    noise: str | Noise = "gaussian",
    *,
    metric: str | Metric = "psnr",
    widen: bool | int = True,
    predictor: Predictor | None = None,
    channel_axis: ChannelAxis = "auto",
) -> Predictor:
    """Extend a predictor to a new denoiser or noise, from a few images.

    Parameters
    ----------
    denoiser : str or Denoiser
        The name of a built-in denoiser, or a `Denoiser`.
    noisy : list of arrays
        The noisy images.
    clean : list of arrays, optional
        Their clean versions, for oracle labels. Without them, the labels come from the risk estimators of `tune` or,
        for a `Noise` of your own, from synthetic samples alone.
    noise : str or Noise
        The noise in the images.
    metric : "psnr", "ssim" or callable
        As in `oracle`. A metric other than PSNR requires `clean`.
    widen : bool or int
        Under Gaussian noise or a `Noise` of your own, whether to also label synthetic samples: crops of `clean` and of
        bundled photographs, at many noise levels. An integer is their maximum number.
    predictor : Predictor, optional
        The predictor to extend. The default is the pretrained "hyperdn+".
    channel_axis : int, None or "auto"
        As in `solve`. Each frame of a stack counts as one image.

    Returns
    -------
    Predictor
        A copy of `predictor` that also supports `denoiser` with `noise`. With two or more images, its `trust` holds
        the leave-one-out `gap` to the oracle, and the `constant_gap` of constant parameters. Both are NaN, with a
        `reason`, if there are no clean images or an optimum lies on a bound of its range.

    Examples
    --------
    >>> import numpy as np, hyperdn_lib as hd
    >>> x = np.tri(32) / 2
    >>> y = x + np.random.default_rng(0).normal(0, 0.1, x.shape)
    >>> predictor = hd.adapt("gaussian-blur", [y], [x], widen=False)
    >>> list(predictor.predict(y, "gaussian-blur"))
    ['width']
    """
    from hyperdn_lib.adaptation.adapt import adapt_predictor
    from hyperdn_lib.inference.predictor import load_pretrained

    denoiser, noise = get_denoiser(denoiser), get_noise(noise)
    if denoiser.needs_gain:
        raise ValueError(f"{denoiser.name} needs a gain for each image, which hd.adapt cannot supply. Use hd.predict.")
    if any(getattr(images, "ndim", 4) < 4 for images in (noisy, clean)):
        raise ValueError("noisy= and clean= must be lists of images: pass [y], not y")
    if not len(noisy) or (clean is not None and len(clean) != len(noisy)):
        raise ValueError(f"expected at least one noisy image, and as many clean images or none; got {len(noisy)} noisy")
    pairs = [
        (frame.normalised, frame.normalised_reference)
        for y, x in zip(noisy, [None] * len(noisy) if clean is None else map(to_numeric_array, clean), strict=True)
        for frame in iterate_frames(denoiser.make_stack(y, channel_axis), noise=noise, reference=x)
    ]
    return adapt_predictor(predictor or load_pretrained(), denoiser, pairs, noise, metric, widen)
