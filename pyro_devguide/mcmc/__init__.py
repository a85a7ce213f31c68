"""Hamiltonian Monte Carlo on a `LogDensity`, with several chains as one tensor program.

`hamiltonian` moves the chains, under a `metric`. `chains` tunes both and decides when to stop, by
the figures of `mixing`.
"""

from pyro_devguide.mcmc.chains import CHAINS, Chains
