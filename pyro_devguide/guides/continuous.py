"""The base of guides that draw all sites jointly, as one unconstrained vector."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from pyro.infer import autoguide

from pyro_devguide.calls import Program
from pyro_devguide.guides.machinery import summaries
from pyro_devguide.guides.machinery.lifecycle import Device, DType
from pyro_devguide.guides.machinery.transforming import Marginals, TransformingGuide
from pyro_devguide.model.handlers import Values
from pyro_devguide.placement.ambient import Ambient
from pyro_devguide.placement.choice import Request


class AutoContinuous(autoguide.AutoContinuous, TransformingGuide):
    """A joint distribution over all latent sites. Subclasses define ``get_posterior``.

    The vector covers every row of subsampled plates, and each step hands the model the rows of
    its batch.

    The other arguments are those of `AutoGuide`.

    Args:
        init_loc_fn: Gives each site its starting value, as `init_to_median` does.

    Examples:
        >>> class AutoWide(dg.AutoContinuous):
        ...     def get_posterior(self, *args):
        ...         return dist.Normal(self._init_loc(), 10.0).to_event(1)
        >>> list(AutoWide(model)(y))
        ['mean']
    """

    median = TransformingGuide.median
    quantiles = TransformingGuide.quantiles

    def __init__(
        self,
        model: Program,
        init_loc_fn: Callable[..., Any] = autoguide.init_to_median,
        *,
        create_plates: Callable[..., Any] | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(model, init_loc_fn)
        self._configure(create_plates, device, dtype)

    def _configure(self, create_plates: Any, device: Device, dtype: DType) -> None:
        """Take the options that Pyro's constructors do not pass on."""
        self.create_plates, self._request = create_plates, Request.parse(device, dtype)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        TransformingGuide._setup_prototype(self, *args, **kwargs)
        self.latent_dim = self._layout.size
        if not self.latent_dim:
            raise RuntimeError(
                f"{type(self).__name__} found no latent variables in the model. A model without "
                "any takes an empty function as its guide."
            )
        self._create_in(Ambient(self._layout.place))

    @property
    def _unconstrained_shapes(self) -> dict[str, torch.Size]:
        # Subclasses written for Pyro's guide read this and the next.
        return {name: site.initial.shape for name, site in self._layout.sites.items()}

    @property
    def _cond_indep_stacks(self) -> dict[str, Any]:
        return {name: site["cond_indep_stack"] for name, site in self.prototype_trace.nodes.items()}

    def _init_loc(self) -> torch.Tensor:
        return self._layout.flatten({name: s.initial for name, s in self._layout.sites.items()})

    def _unpack_latent(self, latent: torch.Tensor) -> Iterator[tuple[Any, torch.Tensor]]:
        for name, value in self._layout.split(latent, among_plates=True).items():
            yield self.prototype_trace.nodes[name], value

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Draw every latent site, given the model's arguments."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        try:
            latent = self.sample_latent(*args, **kwargs)
        except ValueError as error:
            self._blame_sites(error)
            raise
        plates = self._create_plates(*args, **kwargs)
        return self._emit_rows(self._layout.split(latent, among_plates=True), plates, args, kwargs)

    def _blame_sites(self, error: ValueError) -> None:
        """Turn a complaint about the whole vector into one about the sites that caused it."""
        vectors = [p.data for p in self.parameters(recurse=False) if p.shape == (self.latent_dim,)]
        if vectors:
            broken = self._layout.split((~torch.stack(vectors).isfinite()).any(0).float())
            if names := [repr(name) for name, flags in broken.items() if flags.any()]:
                raise ValueError(
                    f"The guide's parameters for site {', '.join(names[:10])} are no longer "
                    "finite. Look for a NaN gradient there, or lower the learning rate."
                ) from error

    def _marginals(self, args: Any, kwargs: Any) -> Marginals:
        layout = self._layout
        try:
            loc, scale = self._loc_scale(*args, **kwargs)
        except NotImplementedError:
            draws = summaries.draw_many(
                lambda: {"latent": self.sample_latent(*args, **kwargs)}, self.latent_dim, -1
            )
            median = summaries.empirical_quantiles([0.5], draws["latent"])[0]
            return {name: (centre, None) for name, centre in layout.split(median).items()}
        locs, scales = layout.split(loc), layout.split(scale.expand_as(loc))
        return {name: (locs[name], scales[name]) for name in locs}
