"""Every name of ``pyro.infer.mcmc``: ours where we have one, else Pyro's."""

import sys
from types import ModuleType

import pyro.infer.mcmc
from pyro.infer.mcmc import *  # noqa: F403

from pyro_devguide.sampling import HMC, MCMC, NUTS  # type: ignore[assignment]

__all__ = list(pyro.infer.mcmc.__all__)

# So that its modules can be imported from here too, with our classes in place of Pyro's.
for _name, _module in vars(pyro.infer.mcmc).items():
    if isinstance(_module, ModuleType):
        if _ours := {k.__name__: k for k in (HMC, MCMC, NUTS) if k.__name__ in vars(_module)}:
            _names, _module = vars(_module), ModuleType(f"{__name__}.{_name}")
            vars(_module).update({k: v for k, v in _names.items() if k[:2] != "__"} | _ours)
        globals()[_name] = sys.modules[f"{__name__}.{_name}"] = _module
