"""``fit``: from a model and its data to a checked posterior."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Never

import pyro
import torch
from pyro.optim import PyroOptim

from pyro_devguide.calls import Call, refuse_keywords
from pyro_devguide.capture.record import frames
from pyro_devguide.errors import FitWarning
from pyro_devguide.fitting.fitted import Fitted, check_count
from pyro_devguide.fitting.loop import checkpoint
from pyro_devguide.fitting.ownership import earlier_modules_set_aside
from pyro_devguide.fitting.procedure import MAX_STEPS, ONLY_OPEN, Callback, Procedure, Sampled
from pyro_devguide.fitting.refine import Refine, Steering
from pyro_devguide.fitting.result import FitResult
from pyro_devguide.fitting.validation.refits import Refitter
from pyro_devguide.parallel import ALONE, Sharding
from pyro_devguide.posterior.labels import copied_labels
from pyro_devguide.posterior.tables import Labels
from pyro_devguide.shapes import plain_broadcasting
from pyro_devguide.threads import exclusively

Saved = FitResult | Mapping[str, Any] | str | os.PathLike[str]


def fit(
    model: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    coords: Labels | None = None,
    guide: Any = None,
    elbo: Any = None,
    optimizer: PyroOptim | None = None,
    particles: int | None = None,
    steps: int | None = None,
    max_steps: int | None = None,
    refine: Refine = "auto",
    chains: int | None = None,
    draws: int | None = None,
    target_accept: float | None = None,
    init: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    plate: str | None = None,
    row_args: Collection[int | str] | None = None,
    shard: str | None = None,
    callbacks: Callback | Sequence[Callback] = (),
    resume: Saved | None = None,
    seed: int | None = 0,
    progress: bool | None = None,
    **unexpected: Never,
) -> FitResult:
    """Fit a posterior by variational inference, and by MCMC if need be. Warn if it is in doubt.

    Args:
        model: a Pyro model, called as ``model(*args, **kwargs)``. If the first of ``args`` is a
            ``DataLoader``, each step puts a batch in its place.
        kwargs: the model's keyword arguments.
        coords: labels, by the name of a plate or other dimension. Summaries show them, and
            predictions match new entries with them.
        guide: an autoguide's class (or a ``functools.partial`` of one), or any guide. The default
            is a Gaussian: full rank up to 500 latent values, then low rank, then diagonal.
        elbo: an ELBO, or any loss that ``SVI`` takes.
        optimizer: one from ``pyro.optim``. Its rate is not adapted.
        particles: draws per step for the default ELBO. By default, as many as are nearly free.
        steps: take exactly this many steps, counting those before ``resume``.
        max_steps: stop here if not converged; 50,000 by default.
        refine: whether to go on from the guide with MCMC. ``"auto"`` does if the checks fail,
            unless the fit has its own ``guide``, ``elbo`` or ``steps``, minibatches or networks.
        chains: how many to run; 8 by default. This and the next two each imply ``refine=True``.
        draws: how many the chains are to make in all. By default, enough to pass the checks.
        target_accept: the acceptance rate to aim at. By default it rises after a divergence.
        init: values of some latent sites, from which the search for a start sets out first.
        batch_size: give the model this many rows of its arguments at each step.
        plate: the model's plate over those rows, if it has several that could be.
        row_args: the positions or keywords of the arguments that have one entry a row. By default,
            the tensors whose first dimension is longest.
        shard: under ``torchrun``, the plate whose rows the ranks divide. Every rank makes the same
            call, with all the data, and gets the same result.
        callbacks: called as ``callback(run)`` after each block of steps; see ``Run``.
        resume: a result, its state or its file, from a call with the same other arguments. If the
            model or data have changed since, its guide serves only as a start.
        seed: reproduces the fit and its draws. ``None`` takes one from torch's generator.
        progress: whether to show a bar. By default, only on a terminal.

    Returns:
        The posterior, its checks, and ways to draw from it.

    Examples:
        >>> result = dg.fit(model, y)
        >>> result.reliable, round(result.guide.median(y)["mean"].item(), 2)
        (True, 1.75)
    """
    refuse_keywords(fit, unexpected)
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    _check_types(model, guide, elbo, optimizer)
    _check_counts(0, steps=steps, max_steps=max_steps)
    _check_counts(1, particles=particles, batch_size=batch_size, chains=chains, draws=draws)
    steering = _steering(Steering(chains, draws, target_accept), refine, init, guide)
    if steps is not None and max_steps is not None:
        raise ValueError("Give steps, which is exact, or max_steps, which is a cap, but not both.")
    if not isinstance(refine, bool) and refine != "auto":
        raise ValueError(f'refine must be "auto", True or False, not {refine!r}.')
    if particles is not None and elbo is not None:
        raise ValueError("particles is for the default ELBO. Set num_particles on yours instead.")
    sharding = Sharding.of(shard, row_args)
    team = sharding.team if sharding else ALONE
    state, seed = team.first(lambda: _origin(resume, seed))
    plate = shard if plate is None and batch_size is not None else plate
    options = {"guide": guide, "elbo": elbo, "optimizer": optimizer, "particles": particles}
    options |= {"batch_size": batch_size, "plate": plate, "row_args": row_args, "refine": refine}
    labels = copied_labels(coords) or (state or {}).get("coords", {})
    options |= {"progress": progress, "coords": labels, "init": init}
    procedure = Procedure(
        model=model,
        call=(args, dict(kwargs or {})),
        steps=steps,
        max_steps=max_steps,
        sharding=sharding,
        callbacks=callbacks,
        state=state,
        seed=seed,
        steering=steering,
        **options,
    )
    # Chains that have begun carry their own draws and aim.
    options |= {"refine": True, "chains": chains} if any(steering) else {}
    again = functools.partial(fit, model, *args, kwargs=kwargs, shard=shard, **options)
    result = _carried_out(procedure, again)
    if result.problems:
        warnings.warn(" ".join(result.problems), FitWarning, stacklevel=frames.user_level())
    return result


def result_of_chains(
    model: Callable[..., Any],
    call: Call,
    chains: Mapping[str, Any],
    promoted_from: torch.dtype | None,
    seed: int,
) -> FitResult:
    """Check the ``chains`` that `MCMC` has run as a fit's are, and make a result of them."""
    sampled = Sampled(chains, promoted_from)
    procedure = Procedure(model=model, call=call, seed=seed, sampled=sampled)
    return _carried_out(procedure, functools.partial(fit, model, *call[0], kwargs=call[1]))


def _carried_out(procedure: Procedure, again: Callable[..., FitResult]) -> FitResult:
    with (
        exclusively(),
        plain_broadcasting(),
        pyro.settings.context(module_local_params=False),
        earlier_modules_set_aside(),
        torch.enable_grad(),
    ):
        run, posterior, untrained = procedure.carry_out()
        fitted = Fitted(run, posterior, Refitter(procedure.afresh(), untrained))
        return FitResult(run, posterior, fitted, procedure.coords, functools.partial(_go_on, again))


def load_fit(
    path: str | os.PathLike[str] | Mapping[str, Any],
    model: Callable[..., Any],
    /,
    *args: Any,
    **options: Any,
) -> FitResult:
    """Open a result that ``FitResult.save`` wrote, given the arguments of its ``fit``.

    Args:
        path: The file, or a ``state_dict()``.
        model: The model that was fitted.
        *args: Its arguments.
        **options: The other options of that `fit`.

    Returns:
        The result as it was saved.

    Raises:
        ValueError: If the model or the data are not those of the saved fit.

    Examples:
        >>> dg.fit(model, y).save("fit.pt")
        >>> dg.load_fit("fit.pt", model, y).reliable
        True
    """
    given = {key: options.get(key) for key in ("steps", "max_steps")}
    given["steering"] = Steering._make(options.pop(key, None) for key in Steering._fields)
    state = checkpoint.unpack(path) | {ONLY_OPEN: given | {"refine": options.get("refine", "auto")}}
    options |= {"resume": state, "steps": state["step"], "max_steps": None, "progress": False}
    options.pop("shard", None)  # No other rank need be there.
    if options.get("refine") is True:  # With steps given, "auto" only takes up the saved chains.
        options["refine"] = "auto"
    return fit(model, *args, **options)


def _origin(resume: Saved | None, seed: int | None) -> tuple[dict[str, Any] | None, int]:
    """The state to go on from, if any, and the seed."""
    if resume is None:
        return None, int(torch.randint(2**62, (), device="cpu") if seed is None else seed)
    state = checkpoint.unpack(resume.state_dict() if isinstance(resume, FitResult) else resume)
    return state, state["seed"]


def _go_on(
    again: Callable[..., FitResult],
    state: Mapping[str, Any],
    steps: int | None,
    max_steps: int | None,
    **options: Any,
) -> FitResult:
    _check_counts(0, steps=steps, max_steps=max_steps)
    if steps is None and max_steps is None:
        max_steps = MAX_STEPS
    counts = {"steps": steps, "max_steps": max_steps}
    totals = {name: state["step"] + count for name, count in counts.items() if count is not None}
    return again(resume=state, **totals, **options)


def _steering(steering: Steering, refine: Refine, init: Any, guide: Any) -> Steering:
    if (aim := steering.target_accept) is not None and not (isinstance(aim, float) and 0 < aim < 1):
        raise ValueError(f"target_accept must be between 0 and 1, not {aim!r}.")
    if refine is False and (given := [k for k, x in steering._asdict().items() if x]):
        raise ValueError(f"{given[0]} is for MCMC, which refine=False forbids. Leave one out.")
    if steering.draws is not None and steering.draws < 4 * (chains := steering.chains or 8):
        raise ValueError(f"draws counts all {chains} chains, and must be at least {4 * chains}.")
    if init is not None and not isinstance(init, Mapping):
        raise TypeError(f"init must be a dict of values by site, not {init!r}.")
    if init and guide is not None:
        raise ValueError("init is for the default guide. Give yours an init_loc_fn instead.")
    return steering


def _check_types(model: Any, guide: Any, elbo: Any, optimizer: Any) -> None:
    if not callable(model):
        raise TypeError(f"fit takes a model first, but got {type(model).__name__}.")
    if guide is not None and not callable(guide):
        raise TypeError(
            f"guide must be a guide or its class, such as dg.AutoNormal, not {guide!r}."
        )
    if elbo is not None and (isinstance(elbo, type) or not callable(elbo)):
        raise TypeError(f"elbo must be an instance, such as dg.Trace_ELBO(), not {elbo!r}.")
    if optimizer is not None and not isinstance(optimizer, PyroOptim):
        raise TypeError(
            f"optimizer must come from pyro.optim, as Adam({{'lr': 0.01}}) does, not {optimizer!r}."
        )


def _check_counts(least: int, **counts: Any) -> None:
    for name, count in counts.items():
        if count is not None:
            check_count(name, count, least)
