"""Every family of guide, and the small models that the guides' tests share."""

from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions.transforms import iterated, planar

import pyro_devguide as dg


def guide_list(model, **options):
    """One part for the first site that the shared models have, and one for the rest."""
    first = ["a", "w"]
    guide = dg.AutoGuideList(model, **options)
    guide.append(dg.AutoNormal(poutine.block(model, expose=first)))
    guide.append(dg.AutoNormal(poutine.block(model, hide=first)))
    return guide


FAMILIES = {
    "delta": dg.AutoDelta,
    "normal": dg.AutoNormal,
    "diagonal": dg.AutoDiagonalNormal,
    "multivariate": dg.AutoMultivariateNormal,
    "low_rank": dg.AutoLowRankMultivariateNormal,
    "laplace": dg.AutoLaplaceApproximation,
    "iaf": dg.AutoIAFNormal,
    "flow": partial(dg.AutoNormalizingFlow, init_transform_fn=partial(iterated, 1, planar)),
    "structured": dg.AutoStructured,
    "gaussian": dg.AutoGaussian,
    "list": guide_list,
    "normal_messenger": dg.AutoNormalMessenger,
    "hierarchical_messenger": dg.AutoHierarchicalNormalMessenger,
    "regressive_messenger": dg.AutoRegressiveMessenger,
}
MESSENGERS = [name for name in FAMILIES if name.endswith("messenger")]


def families(*names, without=()):
    """Run a test with ``family`` set to each named constructor, or to all of them."""
    names = [name for name in names or FAMILIES if name not in without]
    return pytest.mark.parametrize("family", [FAMILIES[name] for name in names], ids=names)


def regression(x, y):
    """Every prior is written with Python numbers."""
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    noise = pyro.sample("noise", dist.Uniform(0.5, 2.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal((x * w).sum(-1), noise), obs=y)


def regression_data(device="cpu", dtype=torch.float32):
    x = torch.tensor([[1.0, 0.0], [0.5, 1.0], [-1.0, 2.0]])
    return x.to(device, dtype), x.sum(-1).to(device, dtype)


def train(model, guide, steps, *args, lr=0.1, elbo=None):
    """Take eager steps at a falling rate, and return the last loss."""
    optim = pyro.optim.ClippedAdam({"lr": lr, "lrd": 0.1 ** (1 / steps)})
    svi = pyro.infer.SVI(model, guide, optim, elbo or dg.Trace_ELBO())
    return [svi.step(*args) for _ in range(steps)][-1]


def particles(count, nesting=1):
    return dg.Trace_ELBO(count, max_plate_nesting=nesting, vectorize_particles=True)


def close(actual, expected, atol=1e-5):
    expected = torch.as_tensor(expected).detach().cpu().double()
    torch.testing.assert_close(actual.detach().cpu().double(), expected, atol=atol, rtol=0)


def same_values(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        close(actual[name], expected[name], atol=1e-6)


def seeded_draw(guide, *args):
    pyro.set_rng_seed(1)
    return {name: value.detach() for name, value in guide(*args).items()}
