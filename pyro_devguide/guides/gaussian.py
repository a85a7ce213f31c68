"""A normal guide whose precision is as sparse as the model's dependencies."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.util import sum_rightmost
from pyro.infer import autoguide
from pyro.infer.autoguide import gaussian

from pyro_devguide.calls import Program
from pyro_devguide.guides.machinery.dependent import DependentGuide
from pyro_devguide.guides.machinery.lifecycle import Device, DType, as_float
from pyro_devguide.guides.machinery.transforming import Marginals
from pyro_devguide.model.handlers import Values
from pyro_devguide.placement.choice import Request


class _Backends(gaussian.AutoGaussianMeta):
    """The metaclass that picks one of our Gaussian guides by ``backend``."""

    # A table of our own: Pyro's would send Pyro's users to our classes.
    backends: dict[str, type] = {}  # noqa: RUF012

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is AutoGaussian:
            backend = kwargs.pop("backend", None) or cls.default_backend
            if backend not in cls.backends:
                raise ValueError(f"backend must be 'dense' or 'funsor', but got {backend!r}")
            return cls.backends[backend](*args, **kwargs)
        return super().__call__(*args, **kwargs)


class AutoGaussian(autoguide.AutoGaussian, DependentGuide, metaclass=_Backends):  # type: ignore[metaclass]
    """Pyro's ``AutoGaussian``, with each site's parameters in that site's place.

    The other arguments are those of `AutoGuide`.

    Args:
        init_loc_fn: Gives each site its starting value, as `init_to_median` does.
        init_scale: The first scale of each unconstrained value.
        backend: ``"dense"``, or ``"funsor"`` if that package is installed.

    Examples:
        >>> list(dg.AutoGaussian(model)(y))
        ['mean']
    """

    median = DependentGuide.median

    def __init__(
        self,
        model: Program,
        *,
        init_loc_fn: Callable[..., Any] = autoguide.init_to_feasible,
        init_scale: float = 0.1,
        backend: str | None = None,
        create_plates: Callable[..., Any] | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(model, init_loc_fn=init_loc_fn, init_scale=as_float(init_scale))
        self.create_plates, self._request = create_plates, Request.parse(device, dtype)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        with self._simplified():
            super()._setup_prototype(*args, **kwargs)
        places = {site.key: site.place.working for site in self._layout.sites.values()}
        for key in self._factors:
            place = places.get(key, self._layout.place)
            for factors in (self.white_vecs, self.prec_sqrts):
                parent, _, leaf = key.rpartition(".")
                tensors: Any = factors.get_submodule(parent)._parameters
                moved = place.move(tensors[leaf + "_unconstrained"].detach())
                tensors[leaf + "_unconstrained"] = torch.nn.Parameter(moved)

    def _affine(self, standard: Values) -> Values:
        return {
            name: attrgetter(site.key)(self.locs)
            + attrgetter(site.key)(self.scales) * site.place.working.move(standard[site.key])
            for name, site in self._layout.sites.items()
        }

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Draw every latent site, given the model's arguments."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        values, densities = self._affine(self._sample_aux_values(temperature=1.0)), {}
        for name, site in self._layout.sites.items():
            log_scale = attrgetter(site.key)(self.scales).log()
            densities[name] = -sum_rightmost(log_scale, site.unconstrained_event_dim)
        plates = self._create_plates(*args, **kwargs)
        return self._emit_rows(values, plates, args, kwargs, densities=densities)

    def _marginals(self, args: Any, kwargs: Any) -> Marginals:
        centres = self._affine(self._sample_aux_values(temperature=0.0))
        return {name: (centre, None) for name, centre in centres.items()}


class AutoGaussianDense(AutoGaussian, gaussian.AutoGaussianDense):
    """The default backend, which factorises one dense precision matrix."""

    def _dense_get_mvn(self) -> dist.MultivariateNormal:
        place, size = self._layout.place, self._dense_size
        shifts, blocks = [], []
        for key in self._dense_scatter:
            root = place.move(attrgetter(key)(self.prec_sqrts))
            white = place.move(attrgetter(key)(self.white_vecs))
            shifts.append((root * white.unsqueeze(-2)).sum(-1).reshape(-1))
            blocks.append((root @ root.mT).reshape(-1))
        rows, cells = map(torch.cat, zip(*self._dense_scatter.values(), strict=True))
        shift, entries = torch.cat(shifts), torch.cat(blocks)
        information = shift.new_zeros(size).index_add(0, rows, shift)
        precision = entries.new_zeros(size * size).index_add(0, cells, entries).view(size, size)
        factor = gaussian._precision_to_scale_tril(precision)
        return dist.MultivariateNormal(factor @ (information @ factor), scale_tril=factor)

    def _marginals(self, args: Any, kwargs: Any) -> Marginals:
        spreads = self._layout.split(self._dense_get_mvn().stddev)
        return {
            name: (centre, spreads[name] * attrgetter(self._layout.sites[name].key)(self.scales))
            for name, (centre, _) in super()._marginals(args, kwargs).items()
        }


class AutoGaussianFunsor(AutoGaussian, gaussian.AutoGaussianFunsor):
    """The backend that eliminates variables with funsor. Its sites must share one place."""
