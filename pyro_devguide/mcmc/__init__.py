"""Hamiltonian Monte Carlo on a model's density.

A `kernel` moves the chains on a `target`: `native` is NUTS in C, and `lockstep` a tensor program.
`adaptation` tunes step sizes and `metric` their geometry. `chains` drives them and keeps the draws,
and `supervised` also decides when to stop, by the figures of `mixing`.
"""

from pyro_devguide.mcmc.chains import Chains
from pyro_devguide.mcmc.supervised import SupervisedChains
from pyro_devguide.mcmc.target import Target
