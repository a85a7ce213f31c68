"""The base of guides that draw in unconstrained space and map each site onto its support."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide.utils import helpful_support_errors

from pyro_devguide import _pyro
from pyro_devguide.guides.base import AutoGuide
from pyro_devguide.guides.machinery import summaries
from pyro_devguide.guides.machinery.plates import visited_sites, within
from pyro_devguide.guides.machinery.point import Delta
from pyro_devguide.guides.machinery.summaries import Levels
from pyro_devguide.model.bounds import SupportReader
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.layout import Site
from pyro_devguide.model.supports import is_elementwise
from pyro_devguide.placement.choice import FAULTS
from pyro_devguide.placement.place import Place

Marginals = Mapping[str, tuple[torch.Tensor, torch.Tensor | None]]
"""For each site, its unconstrained centre and, if its marginals are normal, their scale."""


class TransformingGuide(AutoGuide):
    """Handles plates, supports, Jacobians and summaries for the families built on it.

    A family creates its parameters in ``_setup_prototype``, passes its unconstrained draws to
    ``_emit`` in ``forward``, and describes its marginals in ``_marginals``.
    """

    def _set_up(self, args: Any, kwargs: Any) -> None:
        if self.prototype_trace is not None:
            return
        try:
            with _pyro.outside_calls(self):  # A list of guides may have opened one.
                self._setup_prototype(*args, **kwargs)
        except BaseException:
            self.prototype_trace = self._layout = self._ambient = None
            raise

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        AutoGuide._setup_prototype(self, *args, **kwargs)
        for name, site in self._layout.sites.items():
            if site.transform is None:
                with helpful_support_errors(self.prototype_trace.nodes[name]):
                    raise NotImplementedError(
                        f"{type(self).__name__} cannot map onto the support of site {name!r}, "
                        f"{site.support}. Reparameterise the site, or give it a guide of its own."
                    )

    def _emit(
        self,
        draw: Callable[[Site], torch.Tensor],
        plates: Mapping[str, Any],
        args: Any,
        kwargs: Any,
        points: Container[str] = (),
        densities: Values | None = None,
    ) -> Values:
        """Sample every site at the image of ``draw(site)``, which is called within its plates.

        A site's log density is that of its change of variables, except for ``points``, plus its
        entry in ``densities``, which covers whole plates.
        """
        sites = visited_sites(self._layout, plates)
        drawn: Values = {}
        if moving := self._moving(sites, args, kwargs):
            for name, site in sites.items():
                with within(site, plates):
                    drawn[name] = draw(site)
            sites = self._with_current_supports(sites, drawn, moving, plates, args, kwargs)
        scored = poutine.get_mask() is not False
        zeros: dict[Place, torch.Tensor] = {}
        values = {}
        for name, site in sites.items():
            with within(site, plates):
                unconstrained = drawn[name] if drawn else draw(site)
                if scored and name not in points:
                    value, log_density = site.constrain_with_density(unconstrained)
                else:
                    value, log_density = site.constrain(unconstrained), None
                if scored and densities is not None:
                    extra = site.take_rows(densities[name], plates, 0)
                    log_density = extra if log_density is None else log_density + extra
                if log_density is None:
                    if site.place not in zeros:
                        zeros[site.place] = unconstrained.new_zeros(())
                    log_density = zeros[site.place]
                values[name] = pyro.sample(name, Delta(value, log_density, site.event_dim))
        return values

    def _emit_rows(
        self, unconstrained: Values, plates: Mapping[str, Any], args: Any, kwargs: Any, **more: Any
    ) -> Values:
        """``_emit``, for values that were drawn over whole plates."""

        def rows(site: Site) -> torch.Tensor:
            return site.take_rows(unconstrained[site.name], plates, site.unconstrained_event_dim)

        return self._emit(rows, plates, args, kwargs, **more)

    def _moving(self, sites: Mapping[str, Site], args: Any, kwargs: Any) -> set[str]:
        """The sites whose supports may differ from those of the first call."""
        bounded = [site for site in sites.values() if site.bounded]
        if bounded and self._model is not None and self._arguments_differ(args, kwargs, True):
            return {site.name for site in bounded}
        return {s.name for s in bounded if (s.is_random if self._model is None else s.depends_on)}

    def _with_current_supports(
        self,
        sites: dict[str, Site],
        unconstrained: Values,
        moving: set[str],
        plates: Mapping[str, Any],
        args: Any,
        kwargs: Any,
    ) -> dict[str, Site]:
        master = self if self.master is None else self.master()
        others = dict(getattr(master, "_drawn", {}))
        if not getattr(master, "_takes_all_rows", False):
            others |= {n: p.indices for n, p in plates.items() if p.subsample_size < p.size}
        reader = SupportReader(self._layout, unconstrained, moving, others, self._transform_for)
        try:
            self._call_of(args, kwargs).dry_run(reader)
        except FAULTS:
            # Pyro's guides can be called with arguments that the model cannot.
            for site in (sites[name] for name in moving - reader.sites.keys()):
                if site.is_random or (site.depends_on and any(p.subsamples for p in site.plates)):
                    raise
        return sites | reader.sites

    # Summaries

    def _marginals(self, args: Any, kwargs: Any) -> Marginals:
        raise NotImplementedError

    def _summary_sites(self, centres: Values, args: Any, kwargs: Any) -> dict[str, Site]:
        sites = self._layout.sites
        if moving := self._moving(sites, args, kwargs):
            args, kwargs = self._all_rows(args, kwargs)
            return self._with_current_supports(sites, centres, moving, {}, args, kwargs)
        return sites

    def median(self, *args: Any, **kwargs: Any) -> Values:
        """The image of each site's unconstrained median, for all rows of subsampled plates.

        It is always a point of the support. On a simplex and other joint supports, and where
        bounds depend on other latents, it need not equal the marginal medians of ``quantiles``.
        """
        self._ready(args, kwargs)
        with self._summarising():
            centres = {name: loc for name, (loc, _) in self._marginals(args, kwargs).items()}
            sites = self._summary_sites(centres, args, kwargs)
            return {n: sites[n].constrain(loc).detach().clone() for n, loc in centres.items()}

    def quantiles(self, quantiles: Levels, *args: Any, **kwargs: Any) -> Values:
        levels = summaries.parse_levels(quantiles)
        self._ready(args, kwargs)
        result = {}
        with self._summarising():
            marginals = self._marginals(args, kwargs)
            sites = self._summary_sites({n: m[0] for n, m in marginals.items()}, args, kwargs)
            for name, (loc, scale) in marginals.items():
                site = sites[name]
                if scale is not None and not site.is_random and is_elementwise(site.transform):  # type: ignore[arg-type]
                    result[name] = summaries.normal_quantiles(levels, loc, scale, site.constrain)
        if rest := marginals.keys() - result.keys():
            for name, draws in self._draws(rest, args, kwargs).items():
                result[name] = summaries.empirical_quantiles(levels, draws)
        return {name: result[name] for name in marginals}

    quantiles.__doc__ = AutoGuide.quantiles.__doc__

    def _free_dim(self, args: Any, kwargs: Any) -> int | None:
        sites = self._layout.sites
        if self._moving(sites, args, kwargs):
            return None
        return -1 - max(s.initial.dim() - s.unconstrained_event_dim for s in sites.values())
