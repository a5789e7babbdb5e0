"""Loading a model that the `laptop` profile trained, unless the user has edited something that it would ignore."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hyperdn_lib.denoisers import PAPER_SOLVERS
from hyperdn_lib.inference.predictor import Predictor, load_pretrained
from hyperdn_lib.study import profiles, sources
from hyperdn_lib.study.study import Study


def load_unless_edited(
    study: Study,
    name: str,
    load: Callable[[], Predictor] | None = None,
    profile_keys: Sequence[str] = (),
    overrides: Mapping[str, tuple[Any, Any]] | None = None,
    seed_key: str = "seeds",
) -> list[Predictor] | None:
    """Return a list of the committed seed 0 of the model `name`, or None if the caller must train it.

    The model is loaded if the parameter `committed` lists "checkpoint" and nothing is edited. In that mode, the cell's
    output always states what was done and why.

    Parameters
    ----------
    load : callable, optional
        Returns the model. By default, it is read from checkpoints/`name`.safetensors in the committed results.
    profile_keys : sequence of str
        The parameters that the training reads. One that differs from the named profile's value is an edit.
    overrides : mapping, optional
        For each argument of the training function, its (given, default) values. A difference is an edit.
    seed_key : str
        The parameter that holds the number of seeds. Changing it is no edit, but is reported.
    """
    if "checkpoint" not in study.config.committed:
        return None
    report, defaults = study.reuse_report.add_note, profiles.load_profile(study.config.profile)
    edits = [key for key in profile_keys if getattr(study.config, key) != getattr(defaults, key)]
    edits += [argument for argument, (given, default) in (overrides or {}).items() if given != default]
    if edits:
        report(
            f"`{name}` is trained from scratch at this profile's size, because the committed model would ignore your "
            f"change to `{'`, `'.join(edits)}`. To compare it with the default at the same size, set `committed` to []."
        )
        return None
    if not load and not (study.committed_directory / "checkpoints" / f"{name}.safetensors").exists():
        report(f"`{name}` is trained from scratch at this profile's size, because it has no committed checkpoint.")
        return None
    report(f"Loaded `{name}`, as the `laptop` profile trained it.")
    report("Edits to the library do not retrain a loaded model: set `committed` to [] to train from scratch.")
    if (seed_count := getattr(study.config, seed_key) or study.config.seeds) > 1:
        report(f"Only seed 0 is committed, so `{seed_key}` = {seed_count} does not apply to a loaded model.")
    return [load() if load else study.load_committed_predictor(name)]


def load_converged_plus() -> Predictor:
    """Return the shipped `hyperdn+` models for the converged solvers: the general one and two specialists."""
    return Predictor(load_pretrained().models[:3])


def load_paper_solver_plus() -> Predictor:
    """Return the shipped `hyperdn+` models for the paper's solvers: the general one and two specialists."""
    *specialists, general = load_pretrained().models[3:]
    # The shipped file omits the configurations that its first model also supports.
    known = [(PAPER_SOLVERS[denoiser], noise) for denoiser, noise in sources.TABLE_4]
    return Predictor([replace(general, known=known), *specialists])
