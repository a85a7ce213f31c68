"""A penguin's mass in grams, regressed on its measurements, with an intercept per species."""

import pyro
import pyro.distributions as dist


def regression(sizes, species, n_species, mass):
    with pyro.plate("species", n_species):
        intercept = pyro.sample("intercept", dist.Normal(4000.0, 1000.0))
    with pyro.plate("measurements", sizes.shape[-1]):
        slope = pyro.sample("slope", dist.Normal(0.0, 200.0))
    noise = pyro.sample("noise", dist.HalfNormal(1000.0))
    mean = intercept[species] + (sizes - sizes.mean(0)) @ slope
    with pyro.plate("penguins", len(mass)):
        pyro.sample("mass", dist.Normal(mean, noise), obs=mass)
