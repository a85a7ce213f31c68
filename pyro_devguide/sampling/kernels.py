"""``HMC`` and ``NUTS``: Pyro's kernels, whose transitions are ours."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pyro
import pyro.infer.mcmc as stock
import torch
from pyro.infer.autoguide import init_to_uniform
from pyro.infer.mcmc.util import initialize_model
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.calls import Call, Program
from pyro_devguide.errors import INVALID
from pyro_devguide.fitting.fitted import check_count
from pyro_devguide.model.handlers import Values
from pyro_devguide.sampling.options import Options, SiteGroups, check_number
from pyro_devguide.sampling.potentials import Potential
from pyro_devguide.sampling.session import NothingToSample, Session

_STOCK_HMC, _STOCK_NUTS = stock.HMC, stock.NUTS


class HMC(_STOCK_HMC):  # type: ignore[misc, valid-type]
    """Hamiltonian Monte Carlo, with the arguments of `pyro.infer.HMC`.

    Those for the JIT have no effect, as the model is always compiled. Three defaults differ:

    Args:
        trajectory_length: Unless this or ``num_steps`` is given, lengths are tuned and jittered.
        full_mass: By default the metric is a diagonal with a correction of low rank.
        init_strategy: By default, chains start uniformly within 2 of the origin of their
            coordinates, or near the priors' medians if the model has no density there.

    Examples:
        >>> mcmc = dg.MCMC(dg.HMC(model, step_size=0.2, num_steps=4), 500, disable_progbar=True)
        >>> mcmc.run(y)
        >>> mcmc.get_samples()["mean"].shape
        torch.Size([500])
    """

    initial_params: Any
    potential_fn: Any
    _session: Session | None = None
    _chain = 0  # The one of which `step_size` and `logging` speak.
    _report = "The kernel has not run yet."
    _mass: dict[tuple[str, ...], Tensor] | None = None

    def __init__(
        self,
        model: Program | None = None,
        potential_fn: Callable[[Values], Tensor] | None = None,
        step_size: float = 1,
        trajectory_length: float | None = None,
        num_steps: int | None = None,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        full_mass: bool | SiteGroups | None = None,
        transforms: dict[str, Any] | None = None,
        max_plate_nesting: int | None = None,
        jit_compile: bool = False,
        jit_options: dict[str, Any] | None = None,
        ignore_jit_warnings: bool = False,
        target_accept_prob: float = 0.8,
        init_strategy: Program | None = None,
        *,
        min_stepsize: float = 1e-10,
        max_stepsize: float = 1e10,
    ) -> None:
        given = _arguments(locals())
        check_number("step_size", step_size := given["step_size"])
        if num_steps is not None:
            check_count("num_steps", num_steps, 1)
            trajectory_length = trajectory_length or step_size * num_steps
        limits = min_stepsize, max_stepsize
        self._options = _options(given, trajectory_length=trajectory_length, step_limits=limits)
        _STOCK_HMC.__init__(self, **_for_pyro(given))

    def explain(self) -> str:
        """How the chains run, and why if that is slowly."""
        return self._session.explain() if self._session else self._report

    @property
    def step_size(self) -> float:
        session = self._session
        return session.chains.tuning.step_sizes[self._chain] if session else super().step_size

    @property
    def inverse_mass_matrix(self) -> dict[tuple[str, ...], Tensor]:
        if self._session:
            return self._session.inverse_mass_matrix()
        return self._mass or super().inverse_mass_matrix

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        """Begin one chain, for a driver that calls `sample`."""
        given = self.initial_params and {n: x[None] for n, x in self.initial_params.items()}
        if self._open(warmup_steps, (args, kwargs), 1, given, validates=False):
            self.initial_params = self._latest = self._turn_to(0, self._session.params())  # type: ignore[union-attr]
        else:
            super().setup(warmup_steps, *args, **kwargs)

    def sample(self, params: Values) -> Values:
        if (session := self._session) is None:
            return super().sample(params)
        session.follow_changes()
        if params is not self._latest and not _are_equal(params, self._latest):
            session.move_to({name: value[None] for name, value in params.items()})
        session.advance(1)
        session.chains.drop_draws()
        self._latest = self._turn_to(0, session.params())
        return {name: value.clone() for name, value in self._latest.items()}

    def logging(self) -> OrderedDict[str, str]:
        if (session := self._session) is None:
            return super().logging()
        rate = session.acceptance[self._chain]
        return OrderedDict([("step size", f"{self.step_size:.2e}"), ("acc. prob", f"{rate:.3f}")])

    def diagnostics(self) -> dict[str, Any]:
        if (session := self._session) is None:
            return super().diagnostics()
        return session.diagnostics(self._chain)

    def cleanup(self) -> None:
        """Keep what was learned, and nothing that would not pickle."""
        if self._session is not None:
            self._report, self._mass = self.explain(), self.inverse_mass_matrix
            _pyro.set_step_size(self, self.step_size)
        self._session, self._chain = None, 0
        super().cleanup()

    def _left_to_pyro(self) -> str | None:
        if type(self.mass_matrix_adapter) is not stock.BlockMassMatrix:
            return f"its mass matrix is a {type(self.mass_matrix_adapter).__name__}"
        if not getattr(self, "use_multinomial_sampling", True):
            return "use_multinomial_sampling is off"
        return None

    def _open(
        self,
        warmup: int,
        call: Call,
        chains: int,
        initial: Mapping[str, Tensor] | None,
        validates: bool,
    ) -> bool:
        """Set chains up, unless Pyro's code is to run. Without ``validates``, checks may fail."""
        self._session, self._mass, options = None, None, self._options
        self.transforms = options.transforms
        try:
            if why := self._left_to_pyro():
                self._report = f"Pyro's own kernel runs, because {why}."
            elif self.model is None:
                if initial is None:
                    raise ValueError("With a potential_fn, MCMC needs initial_params.")
                self._on_potential(self.potential_fn, warmup, chains, initial, validates)
            elif options.transforms is not None:
                self._on_pyros_potential(warmup, call, chains, initial, validates)
            else:
                self._on_model(warmup, call, chains, initial, validates)
        except NothingToSample:
            self._report = "Pyro's own kernel runs, because no latent site is continuous."
        return self._session is not None

    def _on_model(
        self, warmup: int, call: Call, chains: int, initial: Any, validates: bool
    ) -> None:
        """Pyro's NUTS takes some models that fail its own validation, or the ELBO's."""
        for checks in dict.fromkeys([True, validates]):
            try:
                session = Session(self.model, call, self._options, warmup, chains, initial, checks)
            except INVALID as error:
                fault = error
                continue
            self._session, self.transforms = session, session.transforms
            self.potential_fn = _LazyPotential(self.model, call, self._options.max_plate_nesting)
            return
        try:
            self._on_pyros_potential(warmup, call, chains, initial, validates)
        except (*INVALID, RuntimeError, KeyError):
            raise fault from None

    def _on_pyros_potential(
        self, warmup: int, call: Call, chains: int, initial: Any, validates: bool
    ) -> None:
        options = self._options
        with pyro.validation_enabled(validates):
            found, self.potential_fn, self.transforms, _ = initialize_model(
                self.model,
                *call,
                transforms=options.transforms,
                max_plate_nesting=options.max_plate_nesting,
                num_chains=chains,
                init_strategy=options.init_strategy or init_to_uniform,
                initial_params=initial,
            )
        rows = initial or (found if chains > 1 else {n: x[None] for n, x in found.items()})
        self._on_potential(self.potential_fn, warmup, chains, rows, validates)

    def _on_potential(
        self, function: Callable, warmup: int, chains: int, initial: Any, validates: bool
    ) -> None:
        if not initial:
            raise NothingToSample
        model = Potential(function, {name: rows[0] for name, rows in initial.items()})
        options = replace(self._options, init_strategy=None)
        self._session = Session(model, ((), {}), options, warmup, chains, initial, validates)

    def _turn_to(self, chain: int, params: Values) -> Values:
        """Speak of one chain from now on, and return its part of ``params``."""
        self._chain, own = chain, {name: rows[chain] for name, rows in params.items()}
        if latest := self._session and self._session.chains.latest:
            _pyro.show_state(self, own, -latest.lp[-1, chain])
        return own


class NUTS(HMC, _STOCK_NUTS):  # type: ignore[misc, valid-type]
    """The No-U-Turn Sampler, with the arguments of `pyro.infer.NUTS` and the defaults of `HMC`.

    Examples:
        >>> kernel = dg.NUTS(model, target_accept_prob=0.9)
        >>> dg.MCMC(kernel, 500, num_chains=2, disable_progbar=True).run(y)
        >>> kernel.inverse_mass_matrix[("mean",)].round(decimals=2)
        tensor([0.2500])
    """

    def __init__(
        self,
        model: Program | None = None,
        potential_fn: Callable[[Values], Tensor] | None = None,
        step_size: float = 1,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        full_mass: bool | SiteGroups | None = None,
        use_multinomial_sampling: bool = True,
        transforms: dict[str, Any] | None = None,
        max_plate_nesting: int | None = None,
        jit_compile: bool = False,
        jit_options: dict[str, Any] | None = None,
        ignore_jit_warnings: bool = False,
        target_accept_prob: float = 0.8,
        max_tree_depth: int = 10,
        init_strategy: Program | None = None,
    ) -> None:
        given = _arguments(locals())
        check_count("max_tree_depth", max_tree_depth, 1)
        self._options = _options(given, max_tree_depth=max_tree_depth)
        _STOCK_NUTS.__init__(self, **_for_pyro(given))


class _LazyPotential:
    """Pyro's potential of a model, for a hook or a caller that asks for it."""

    def __init__(self, model: Program, call: Call, nesting: int | None) -> None:
        self._arguments, self._nesting = (model, *call), nesting
        self._function: Callable[[Values], Tensor] | None = None

    def __call__(self, params: Values) -> Tensor:
        if self._function is None:
            options = {"max_plate_nesting": self._nesting, "initial_params": params}
            self._function = initialize_model(*self._arguments, **options)[1]
        return self._function(params)


def _arguments(names: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in names.items() if name != "self"}
    return given | ({"step_size": 1} if given["step_size"] is None else {})


def _options(given: Mapping[str, Any], **more: Any) -> Options:
    shared = {name: given[name] for name in Options.__dataclass_fields__ if name in given}
    return Options(**shared | more)


def _for_pyro(given: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that were left to us, so that Pyro's own defaults apply."""
    return {name: value for name, value in given.items() if value is not None}


def _are_equal(one: Values, other: Values) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[n], other[n]) for n in one)
