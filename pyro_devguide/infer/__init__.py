"""Every name of ``pyro.infer``: ours where we have one, else Pyro's."""

import sys

import pyro.infer
import pyro.infer.reparam
from pyro.infer import *  # noqa: F403

from pyro_devguide.elbo import Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO
from pyro_devguide.guides import Predictive
from pyro_devguide.infer import autoguide, mcmc
from pyro_devguide.sampling import HMC, MCMC, NUTS  # type: ignore[assignment]
from pyro_devguide.svi import (  # type: ignore[assignment]
    SVI,
    JitTrace_ELBO,
    JitTraceEnum_ELBO,
    JitTraceGraph_ELBO,
    JitTraceMeanField_ELBO,
)

__all__ = list(pyro.infer.__all__)

# Pyro's modules can be imported from here too, other than those whose classes we replace.
_replaced = {
    getattr(theirs, name).__module__
    for theirs, ours in ((pyro.infer, globals()), (pyro.infer.autoguide, vars(autoguide)))
    for name in theirs.__all__
    if getattr(theirs, name) is not ours[name]
}
for _name, _module in list(sys.modules.items()):
    if _name.startswith("pyro.infer.") and _name not in _replaced:
        sys.modules.setdefault(_name.replace("pyro", "pyro_devguide", 1), _module)


def __getattr__(name: str) -> object:
    try:
        return sys.modules[f"{__name__}.{name}"]
    except KeyError:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None
