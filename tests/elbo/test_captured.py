"""Every estimator runs from a captured graph, which is itself checked against the eager step."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg

Y = torch.tensor([2.0, -0.5, 0.3])
SHIFTS = torch.tensor([0.0, 1.0])


def model():
    loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
    lift = pyro.sample("lift", dist.Normal(loc, 1.0))
    k = pyro.sample("k", dist.Categorical(torch.ones(2)))
    a = pyro.sample("a", dist.Bernoulli(0.4))
    with pyro.plate("rows", 3):
        b = pyro.sample("b", dist.Bernoulli(0.2 + 0.5 * a))
        pyro.sample("y", dist.Normal(lift + b + SHIFTS[k], 1.0), obs=Y)
    dg.add_cost("penalty", 0.1 * loc**2)


def guide():
    theta = pyro.param("theta", torch.zeros(9))
    loc = pyro.sample("loc", dist.Normal(theta[0], 0.5))
    pyro.sample("lift", dist.Normal(theta[1] + loc / 2, 0.5))
    pyro.sample("k", dist.Categorical(logits=theta[2:4]))
    learned = {"baseline_value": pyro.param("level", torch.tensor(0.0))}
    a = pyro.sample("a", dist.Bernoulli(logits=theta[4]), infer={"baseline": learned})
    with pyro.plate("rows", 3):
        pyro.sample("b", dist.Bernoulli(logits=theta[5:8] + theta[8] * a))


OPTIONS = {
    "score function": {},
    "decaying": {"baseline": {"use_decaying_avg_baseline": True}},
    "leave one out": {"num_particles": 2, "baseline": "leave_one_out"},
    "vectorised": {"num_particles": 2, "baseline": "leave_one_out", "vectorize_particles": True},
    "disarm": {"estimator": "disarm"},
    "relaxed": {"estimator": "gumbel_softmax", "temperature": torch.tensor(0.7)},
    "straight through": {"estimator": "gumbel_softmax", "straight_through": True},
    "analytic KL": {"analytic_kl": True},
    "sticking the landing": {"sticking_the_landing": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_step_is_captured(name, no_compiler):
    elbo = dg.SurrogateELBO(**OPTIONS[name])
    svi = dg.SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), elbo, compile=True)
    for _ in range(5):
        svi.step()
    before = {name: value.clone() for name, value in pyro.get_param_store().items()}
    svi.step()
    assert svi.compiled, svi.explain()
    assert not torch.equal(pyro.param("theta"), before["theta"])
    for key in (key for key in before if key.startswith("__baseline")):
        assert not torch.equal(pyro.param(key), before[key])
