"""The surrogate ELBO, its presets and its cost accumulator."""

from pyro.infer import TraceEnum_ELBO

from .surrogate import SurrogateELBO, Trace_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO

__all__ = [
    "SurrogateELBO",
    "TraceEnum_ELBO",
    "TraceGraph_ELBO",
    "TraceMeanField_ELBO",
    "Trace_ELBO",
]
