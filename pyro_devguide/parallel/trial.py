"""Finds a way to run a model and guide on a share of the rows, and checks that it is right.

A program may be given its rows of the arguments, or all of them and only its indices from the
plate. Neither suits every program, and one that centres a column within itself suits neither. So
each is tried against a run on all the rows, with the same latent values. The last resort is to
run on all the rows, and score only the share.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.util import scale_and_mask
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide.calls import Call, Key, Program
from pyro_devguide.elbo.wrappers import unwrapped
from pyro_devguide.errors import first_line, raise_if_machine_fault
from pyro_devguide.parallel.draws import RankGenerators
from pyro_devguide.parallel.share import Share
from pyro_devguide.parallel.team import Team
from pyro_devguide.placement import placed_pair
from pyro_devguide.rng import private_rng

Sites = dict[tuple[str, str], Any]  # By role and name.
_ROLES = ("model", "guide")


class UnshardableError(ValueError):
    """The plate to shard is missing, or has no rows that could be divided."""


class RankPlan(NamedTuple):
    """How this rank runs its ``share``. ``cut`` names the programs that get cut arguments."""

    share: Share
    cut: frozenset[str]
    draws_locally: bool
    mask: Tensor | None = None  # Marks the share's rows, if the programs must see all of them.


class Trial:
    """One run on all the rows, which shows the plate and the parameters."""

    def __init__(self, model: Program, guide: Program, call: Call, plate: str) -> None:
        self.programs = dict(zip(_ROLES, placed_pair(model, guide), strict=True))
        self.guide_runs_model = isinstance(poutine.unwrap(guide), GuideMessenger)
        self.call, self.plate = call, plate
        self.sites: Sites = {}
        self.devices: set[torch.device] = set()
        with poutine.block():
            getattr(guide, "initialize", lambda *args, **kwargs: None)(*call[0], **call[1])
        self.sites, self.parameters = self._run(self.programs, None, seed=None)
        self.devices = {site["log_prob"].device for site in self._scored(self.sites).values()}

    def plan(self, team: Team, keys: Collection[Key] | None, draws: RankGenerators) -> RankPlan:
        """The cheapest way that gives the right densities."""
        # A slope that starts at zero would hide whatever is wrong with its column.
        trained = [p.data for p in self.parameters.values() if p.requires_grad]
        originals, generator = [p.clone() for p in trained], torch.Generator().manual_seed(0)
        try:
            for p in trained:
                noise = torch.randn(p.shape, generator=generator, device="cpu")
                p.add_(0.03 * (noise + noise.sign()).to(p))
            return self._plan(team, keys, draws)
        finally:
            for p, original in zip(trained, originals, strict=True):
                p.copy_(original)

    def _plan(self, team: Team, keys: Collection[Key] | None, draws: RankGenerators) -> RankPlan:
        frame = self._frame()
        share = Share.of(self.plate, frame.full_size or frame.size, frame.size, team)
        draws_locally = any(
            role == "guide" and _is_drawn(site) and self._frame_of(site)
            for (role, _), site in self._scored(self.sites).items()
        )
        whole, noisy, faults = self._run(self.programs, None)[0], None, []
        for cut in map(frozenset, (_ROLES, ["model"], ["guide"], [])):
            programs = {
                role: _on_share(program, share, keys if role in cut else (), draws)
                for role, program in self.programs.items()
            }
            try:
                part = self._run(programs, share)[0]
                wrong = set(self._differences(whole, part, share))
                if wrong and noisy is None:  # Dropout, say, can be compared only in shape.
                    noisy = set(self._differences(whole, self._run(self.programs, None, 1)[0]))
                if wrong := wrong - (noisy or set()):
                    raise ValueError("the {}'s site {!r} has another density".format(*min(wrong)))
                if not noisy:
                    self._check_gradients(whole, part, share)
                return RankPlan(share, cut, draws_locally)
            except (ValueError, RuntimeError, IndexError, TypeError, KeyError) as error:
                raise_if_machine_fault(error)
                faults.append(error)
        warnings.warn(
            f"Every rank runs on all of plate {self.plate!r}, which is right but no faster than "
            "one process. On some of its rows alone, "
            f"{first_line(faults[0])}. A row's terms must not depend on "
            "other rows, so centre and scale columns beforehand. Pass data with one entry a row "
            "as arguments, and index any other such tensor, parameters included, by the plate: "
            f"`with pyro.plate({self.plate!r}, n) as rows: loc[rows]`.",
            stacklevel=1,
        )
        local = (s["log_prob"] for s in self._scored(whole).values() if self._frame_of(s))
        mask = next(local, torch.zeros(())).new_zeros(share.batch, dtype=torch.bool)
        mask[share.rows] = True
        return RankPlan(share, frozenset(), draws_locally, mask)

    def _frame(self) -> CondIndepStackFrame:
        frames = {f.name: f for site in self.sites.values() for f in site["cond_indep_stack"]}
        if self.plate not in frames:
            raise UnshardableError(
                f"The model has no plate {self.plate!r} to shard; its plates are {sorted(frames)}."
            )
        frame = frames[self.plate]
        if not frame.vectorized or frame.size < 1:
            raise UnshardableError(
                f"To be sharded, plate {self.plate!r} needs a size and a `with` statement, as in "
                f"`with pyro.plate({self.plate!r}, len(y)):`."
            )
        return frame

    def _frame_of(self, site: Mapping[str, Any]) -> CondIndepStackFrame | None:
        return next((f for f in site["cond_indep_stack"] if f.name == self.plate), None)

    def _rows_of(
        self, site: Any, tensor: Tensor, share: Share | None, event_dim: int = 0
    ) -> Tensor:
        """Those rows of a whole site's ``tensor`` that are in ``share``."""
        if share is None or (frame := self._frame_of(site)) is None:
            return tensor
        dim = frame.dim - event_dim  # type: ignore[operator]
        has_rows = tensor.dim() >= -dim and tensor.size(dim) == share.batch
        return tensor.narrow(dim, share.start, share.count) if has_rows else tensor

    def _run(
        self, programs: Mapping[str, Program], share: Share | None, seed: int | None = 0
    ) -> tuple[Sites, dict[str, Tensor]]:
        """Run the guide and model on the first run's draws, and score their sites."""
        held = {
            name: self._rows_of(site, site["value"].detach(), share, len(site["fn"].event_shape))
            for (role, name), site in self._scored(self.sites).items()
            if _is_drawn(site) and (role == "guide" or ("guide", name) not in self.sites)
        }
        (args, kwargs), traces = self.call, {}
        with poutine.block(), pyro.validation_enabled(False), torch.enable_grad():
            with private_rng(*self.devices, seed=seed), _Hold(held, self.sites):
                traces["guide"] = poutine.trace(programs["guide"]).get_trace(*args, **kwargs)
                if not self.guide_runs_model:
                    model = poutine.replay(programs["model"], traces["guide"])
                    traces["model"] = poutine.trace(model).get_trace(*args, **kwargs)
            nodes = {(role, n): s for role, t in traces.items() for n, s in t.nodes.items()}
            sites = {key: site for key, site in nodes.items() if site["type"] == "sample"}
            for site in self._scored(sites).values():
                log_prob = site["fn"].log_prob(site["value"], *site["args"], **site["kwargs"])
                site["log_prob"] = scale_and_mask(log_prob, site["scale"], site["mask"])
        return sites, parameters_in({n: s for (_, n), s in nodes.items() if s["type"] == "param"})

    @staticmethod
    def _scored(sites: Sites) -> Sites:
        return {
            key: site
            for key, site in sites.items()
            if not site_is_subsample(site) and not site["infer"].get("_deterministic")
        }

    def _terms(self, whole: Sites, part: Sites, share: Share | None) -> Iterator[tuple]:
        """Each site's key, the densities that it should have in ``part``, and those that it has."""
        for key, site in self._scored(whole).items():
            expected, found = self._rows_of(site, site["log_prob"], share), part[key]["log_prob"]
            if share is not None and self._frame_of(site):
                found = found * (share.count / share.batch)
            yield key, expected, found

    def _differences(self, whole: Sites, part: Sites, share: Share | None = None) -> Iterator[Any]:
        for key, expected, found in self._terms(whole, part, share):
            if expected.numel() != found.numel():
                raise ValueError("the {}'s site {!r} has the wrong shape".format(*key))
            expected, found = (t.detach().reshape(-1).cpu() for t in (expected, found))
            typical = expected.abs().nan_to_num(0.0, 0.0).mean()
            # Part of a float64 model may be a float32 network.
            tolerance = max(torch.finfo(t).eps for t in (expected.dtype, torch.float)) ** 0.5
            close = found.isclose(expected, tolerance, tolerance * (1 + float(typical)), True)
            if not close.all():
                yield key

    def _check_gradients(self, whole: Sites, part: Sites, share: Share) -> None:
        """Parameters often start equal for all rows, so only gradients show which were read."""
        trained = {name: p for name, p in self.parameters.items() if p.requires_grad}
        _, *sides = zip(*self._terms(whole, part, share), strict=True)
        gradients = []
        with torch.enable_grad():
            for side in sides:
                terms = [term.sum() for term in side if term.requires_grad]
                if not terms or not trained:
                    return
                options: Any = {"retain_graph": True, "materialize_grads": True}
                gradients.append(torch.autograd.grad(terms, list(trained.values()), **options))
        for name, expected, found in zip(trained, *gradients, strict=True):
            if expected.layout is torch.strided and expected.numel():
                stray = (expected == 0) & (found.abs() > 1e-4 + 1e-3 * expected.abs().max())
                if stray.any():
                    raise ValueError(f"the wrong rows of parameter {name!r} are read")


def parameters_in(sites: Mapping[str, Any]) -> dict[str, Tensor]:
    """The unconstrained tensors of ``param`` sites, each under the first of its names."""
    names = {sites[name]["value"].unconstrained(): name for name in sorted(sites, reverse=True)}
    return {name: tensor for tensor, name in names.items()}


def _is_drawn(site: Mapping[str, Any]) -> bool:
    return not site["is_observed"] and not isinstance(unwrapped(site["fn"]), Delta)


def _on_share(
    program: Program, share: Share, keys: Collection[Key] | None, draws: RankGenerators
) -> Program:
    return lambda *args, **kwargs: share.run(program, share.cut((args, kwargs), keys), draws)


class _Hold(Messenger):
    """Gives latent sites the ``values``, and plates the indices that they had in ``sites``."""

    def __init__(self, values: Mapping[str, Tensor], sites: Sites) -> None:
        super().__init__()
        self.values = dict(values)
        for (_, name), site in sites.items():
            if site_is_subsample(site):
                self.values.setdefault(name, site["value"])

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and msg["name"] in self.values:
            msg["value"] = self.values[msg["name"]]
