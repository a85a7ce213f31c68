"""Hamiltonian Monte Carlo on a `LogDensity`, with several chains as one tensor program.

`hamiltonian` moves the chains on a `target`, under a `metric`, and `jumps` between modes.
`chains` tunes both and decides when to stop, by the figures of `mixing`.
"""

from pyro_devguide.mcmc.chains import Chains
from pyro_devguide.mcmc.target import Target
