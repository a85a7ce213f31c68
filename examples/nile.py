"""The Nile's yearly flow as a drifting level seen through noise, written as a plain loop."""

import pyro
import pyro.distributions as dist


def local_level(volume, drift=40.0):
    """``drift`` is the sd of the level's yearly change."""
    noise = pyro.sample("noise", dist.LogNormal(5.0, 1.0))
    level, spread = 1000.0, 300.0
    for year, flow in enumerate(volume):
        level = pyro.sample(f"level_{year}", dist.Normal(level, spread))
        pyro.sample(f"volume_{year}", dist.Normal(level, noise), obs=flow)
        spread = drift
