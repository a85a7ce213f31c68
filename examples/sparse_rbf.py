"""A molecule's hydration free energy from its sparse fingerprint, by a radial-basis network.

The centres are dense parameters. They start at rows of the data and are learned through
``dg.cdist``; the weights, the length scale and the noise get a posterior.
"""

import pyro
import pyro.distributions as dist
import torch

import pyro_devguide as dg


def radial_basis(fingerprints, energy, n_centres=16):
    centres = pyro.param("centres", lambda: evenly_spaced_rows(fingerprints, n_centres))
    pyro.factor("shrinkage", -0.05 * centres.square().sum())
    length = pyro.sample("length", dist.LogNormal(2.5, 0.3))
    intercept = pyro.sample("intercept", dist.Normal(0.0, 10.0))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 0.5))
    weights = pyro.sample("weights", dist.Normal(0.0, 10.0).expand([n_centres]).to_event(1))

    squares = dg.cdist(fingerprints, centres, squared=True)
    basis = torch.exp(-0.5 * squares / length[..., None] ** 2)
    mean = intercept + (basis * weights).sum(-1)
    with pyro.plate("molecules", len(energy)):
        pyro.sample("energy", dist.Normal(mean, noise), obs=energy)


def evenly_spaced_rows(matrix, count):
    rows = torch.arange(count, device=matrix.device) * len(matrix) // count
    return matrix.index_select(0, rows).to_dense()
