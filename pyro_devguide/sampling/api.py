"""``MCMC``: Pyro's driver, which runs our kernels' chains together and in one process."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyro.infer
from pyro import poutine
from torch import Tensor

from pyro_devguide import _pyro, progress
from pyro_devguide.calls import Call
from pyro_devguide.capture.record import frames
from pyro_devguide.errors import FitWarning
from pyro_devguide.fitting.api import result_of_chains
from pyro_devguide.fitting.checks.chains import run_problems
from pyro_devguide.fitting.fitted import check_count
from pyro_devguide.fitting.loop import checkpoint
from pyro_devguide.fitting.result import FitResult
from pyro_devguide.interrupts import deferring_ctrl_c
from pyro_devguide.sampling.kernels import HMC
from pyro_devguide.sampling.session import Session

_STOCK_MCMC = pyro.infer.MCMC
_PROTOCOL = "setup", "sample", "cleanup"


class MCMC(_STOCK_MCMC):  # type: ignore[misc, valid-type]
    """Runs chains, with the arguments and methods of `pyro.infer.MCMC`.

    Those of our `NUTS` and `HMC` run on torch's threads, so ``mp_context`` has no effect. They
    bring one `FitWarning` if they should not be trusted, and Ctrl-C keeps their draws so far. Any
    other kernel runs as it does in Pyro.

    Examples:
        >>> mcmc = dg.MCMC(dg.NUTS(model), 1000, num_chains=4, disable_progbar=True)
        >>> mcmc.run(y)
        >>> mcmc.get_samples(group_by_chain=True)["mean"].shape, mcmc.result().reliable
        (torch.Size([4, 1000]), True)
    """

    _finished: dict[str, Any] | None = None  # The arguments of `result_of_chains`.

    def __init__(
        self,
        kernel: Any,
        num_samples: int,
        warmup_steps: int | None = None,
        initial_params: Mapping[str, Tensor] | None = None,
        num_chains: int = 1,
        hook_fn: Callable[[Any, dict[str, Tensor], str, int], object] | None = None,
        mp_context: str | None = None,
        disable_progbar: bool = False,
        disable_validation: bool | None = True,
        transforms: dict[str, Any] | None = None,
        save_params: Sequence[str] | None = None,
    ) -> None:
        check_count("num_samples", num_samples, 1)
        check_count("num_chains", num_chains, 1)
        if warmup_steps is not None:
            check_count("warmup_steps", warmup_steps, 0)
        if not isinstance(kernel, pyro.infer.mcmc.mcmc_kernel.MCMCKernel):
            raise TypeError(f"kernel must be a kernel, such as NUTS(model), not {kernel!r}.")
        if isinstance(kernel, HMC) and kernel.model is not None:
            kernel.potential_fn = None  # That of an earlier run.
        with warnings.catch_warnings():
            if isinstance(kernel, HMC):
                warnings.filterwarnings("ignore", "num_chains=.* is more than available_cpu")
            super().__init__(
                *(kernel, num_samples, warmup_steps, initial_params, num_chains, hook_fn),
                *(mp_context, disable_progbar, disable_validation, transforms, save_params),
            )
        self._given_transforms, self._hook, self._is_quiet = transforms, hook_fn, disable_progbar
        self._initial, self._wanted = initial_params, num_samples  # Ctrl-C may leave fewer.
        if initial_params and num_chains == 1:
            self._initial = {name: value[None] for name, value in initial_params.items()}

    def run(self, *args: Any, **kwargs: Any) -> None:
        """Warm up and sample. The arguments are the model's."""
        kernel, self._finished, self.transforms = self.kernel, None, self._given_transforms
        call = tuple(x.detach() if isinstance(x, Tensor) else x for x in args), kwargs
        with poutine.block():
            if not (self._drives(kernel) and self._open(call)):
                super().run(*args, **kwargs)
                return
            try:
                names = self._saved_names(kernel._session)
                is_whole = self._sample(kernel._session)
                problems = self._keep(kernel._session, names, (args, kwargs))
            finally:
                kernel.cleanup()
        if not is_whole:
            problems.insert(0, f"The run was stopped after {self.num_samples:,} draws a chain.")
        if problems:
            warnings.warn(" ".join(problems), FitWarning, stacklevel=frames.user_level())

    def explain(self) -> str:
        """How the chains ran, and why if that was slowly."""
        if isinstance(self.kernel, HMC):
            return self.kernel.explain()
        return f"{type(self.kernel).__name__} is not one of our kernels, so it runs as in Pyro."

    def result(self) -> FitResult:
        """The draws as a `FitResult`, with its checks, predictions and comparisons.

        Raises:
            ValueError: Unless our `NUTS` or `HMC` has run on a model, and kept all its sites.
        """
        if self._finished is None:
            raise ValueError(
                "result() needs a finished run of pyro_devguide's NUTS or HMC on a model that "
                "passes validation, with no potential_fn, transforms or save_params."
            )
        return result_of_chains(**self._finished)

    def _drives(self, kernel: Any) -> bool:
        """A subclass with transitions of its own is called one transition at a time, by Pyro."""
        return all(getattr(type(kernel), name) is getattr(HMC, name) for name in _PROTOCOL)

    def _open(self, call: Call) -> bool:
        initial = self._initial
        if not initial and (shared := self.kernel.initial_params):
            initial = {name: x.expand(self.num_chains, *x.shape) for name, x in shared.items()}
        is_on = pyro.settings.get("validate_distributions_torch")
        validates = is_on if self.disable_validation is None else not self.disable_validation
        self.num_samples = self._wanted
        return self.kernel._open(self.warmup_steps, call, self.num_chains, initial, validates)

    def _saved_names(self, session: Session) -> list[str]:
        names = session.chains.target.names
        for name in (saved := getattr(self.kernel, "save_params", names)):
            if name not in names:
                raise ValueError(f"save_params names {name!r}, which is no continuous latent site.")
        return sorted(saved)

    def _sample(self, session: Session) -> bool:
        """Returns whether the run came to its end."""
        total, stops = self.warmup_steps + self.num_samples, list[bool]()
        with (
            progress.bar(not self._is_quiet, "Warmup", "it", total=total) as bar,
            deferring_ctrl_c(lambda: stops.append(True)),
        ):
            while (done := session.chains.transitions) < total and not stops:
                session.advance(1 if self._hook else total - done)
                drawn = done - self.warmup_steps
                stage, iteration = ("Warmup", done) if drawn < 0 else ("Sample", drawn)
                if not bar.disable:
                    bar.set_description(stage, refresh=False)
                    bar.set_postfix(self.kernel.logging(), refresh=False)
                    bar.update(session.chains.transitions - done)
                if self._hook:
                    self._call_hook(session, stage, iteration)
        if not session.chains.count:
            raise KeyboardInterrupt
        return session.chains.count == self.num_samples

    def _call_hook(self, session: Session, stage: str, iteration: int) -> None:
        kernel, params = self.kernel, session.params()
        for chain in range(self.num_chains):
            label = f"{stage} [{chain}]" if self.num_chains > 1 else stage
            self._hook(kernel, kernel._turn_to(chain, params), label, iteration)  # type: ignore[misc]
        session.follow_changes()

    def _keep(self, session: Session, names: Sequence[str], call: Call) -> list[str]:
        """Store the draws where Pyro's methods look for them, and return their problems."""
        kernel, chains, samples = self.kernel, session.chains, session.samples()
        is_model = not session.is_potential
        self.transforms = self.transforms or kernel.transforms or {}
        if self._given_transforms or not is_model:
            samples = {n: session.transforms[n](x) for n, x in samples.items()}
            samples |= {n: t.inv(samples[n]) for n, t in self.transforms.items() if n in samples}
        diagnostics = list(map(session.diagnostics, range(self.num_chains)))
        kernel._chain, self.num_samples = 0, chains.count
        _pyro.keep_run(self, {name: samples[name] for name in names}, diagnostics, call)
        if is_model and len(names) == len(samples):
            promotion = session.density.data.promotion
            self._finished = {
                "model": session.model,
                "call": session.call,
                "chains": checkpoint.copied(chains.state_dict()),
                "promoted_from": promotion and promotion.dtype,
                "seed": session.seed,
            }
        return run_problems(chains)
