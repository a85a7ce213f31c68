"""Sites that are scored together give what Pyro gives one by one, in fewer operators."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine

import pyro_devguide as dg
from tests.support.elbo import assert_same, step

FAMILIES = [
    lambda x: dist.Normal(x, 2.0),
    lambda x: dist.Normal(x.double(), 2.0),
    lambda x: dist.LogNormal(x, x),
    lambda x: dist.Cauchy(x, x),
    lambda x: dist.Laplace(x, x),
    lambda x: dist.StudentT(3 + x, x, x),
    lambda x: dist.Gamma(x, 2.0),
    lambda x: dist.Bernoulli(logits=x),
    lambda x: dist.Bernoulli(x / (1 + x)),
    lambda x: dist.Normal(x, 2.0).mask(False),
    dist.HalfNormal,
    dist.HalfCauchy,
    dist.Exponential,
    dist.Poisson,
]


def model():
    for i in range(16):
        z = pyro.sample(f"z_{i}", dist.LogNormal(0.0, 1.0))
        with pyro.plate(f"rows_{i}", 2 + i % 2, dim=-1), poutine.scale(scale=1 + i % 2):
            for j, family in enumerate(FAMILIES):
                pyro.sample(f"y_{i}_{j}", family(z), obs=torch.ones(2 + i % 2))
        fn = dist.Normal(z[..., None], torch.ones(3)).to_event(1)
        with poutine.mask(mask=torch.tensor(False)) if i == 0 else poutine.scale(scale=1.0):
            pyro.sample(f"x_{i}", fn, obs=torch.full([3], float(i)))


def guide():
    loc = pyro.param("loc", torch.linspace(-1, 1, 16))
    for i in range(16):
        pyro.sample(f"z_{i}", dist.LogNormal(loc[i], 0.3))


@pytest.mark.parametrize("options", [{}, {"num_particles": 2, "vectorize_particles": True}])
@pytest.mark.parametrize("name", ["Trace_ELBO", "TraceMeanField_ELBO"])
def test_mixed_families_shapes_and_scales(name, options):
    expected = step(getattr(infer, name)(**options), model, guide)
    assert_same(step(getattr(dg, name)(**options), model, guide), expected)


def observe(loc, values, **options):
    for i, value in enumerate(values):
        pyro.sample(f"y_{i}", dist.Normal(loc, 1.0, **options), obs=value)


def test_autograd_nodes_per_site(device):
    def nodes(count):
        loc = torch.zeros((), device=device, requires_grad=True)
        values = torch.ones(count, device=device)
        loss = dg.SurrogateELBO().differentiable_loss(lambda: observe(loc, values), lambda: None)
        seen = level = {loss.grad_fn}
        while level := {child for node in level for child, _ in node.next_functions if child}:
            seen = seen | level
        return len(seen)

    assert nodes(40) - nodes(20) <= 20


def test_faults_name_the_one_site():
    values, elbo = torch.ones(20), dg.SurrogateELBO(max_plate_nesting=1)
    with pytest.raises(ValueError, match='at site "y_0", invalid log_prob shape'):
        elbo.loss(lambda: observe(torch.zeros(2), torch.ones(20, 2)), lambda: None)
    values[13] = math.nan
    with pytest.raises(ValueError, match="log_prob at site 'y_13'"):
        elbo.loss(lambda: observe(0.0, values), lambda: None)
    with pytest.raises(FloatingPointError, match=r"because of model site 'y_13'\. "):
        elbo.loss_and_grads(lambda: observe(0.0, values, validate_args=False), lambda: None)
