"""Pyro's ``MCMC``, ``NUTS`` and ``HMC`` on our chains.

`kernels` and `api` have Pyro's interface. A `session` is one run: it takes its `options`, finds its
`starts`, and chooses coordinates and precision in warm-up. `potentials` turn into models.
"""

from pyro_devguide.sampling.api import MCMC
from pyro_devguide.sampling.kernels import HMC, NUTS

__all__ = ["HMC", "MCMC", "NUTS"]
