"""Each unbiased estimator's mean is the gradient that exact enumeration gives."""

import math
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine

import pyro_devguide as dg
from tests.support.elbo import assert_same, bits, exact_gradient, step

THETA = torch.tensor([0.4, -0.7, 1.2, -0.3, 0.6, 2.0])
Y = torch.tensor([1.5, -0.5])
SUPPORTS = {"a": bits(), "b": bits(2), "k": [torch.tensor(0), torch.tensor(1)]}


def model():
    a = pyro.sample("a", dist.Bernoulli(0.3))
    with pyro.plate("rows", 2, dim=-1):
        b = pyro.sample("b", dist.Bernoulli(0.2 + 0.5 * a))
        pyro.sample("y", dist.Normal(2 * b - a, 1.0), obs=Y)
    k = pyro.sample("k", dist.Categorical(torch.ones(2)))
    dg.add_cost("extra", 3 * k * a)


def layered_guide(theta, **options):
    def guide():
        a = pyro.sample("a", dist.Bernoulli(logits=theta[..., 0]), infer=options)
        with pyro.plate("rows", 2, dim=-1):
            logits = theta[..., 0, 1:3] if theta.dim() > 1 else theta[1:3]
            pyro.sample("b", dist.Bernoulli(logits=logits + theta[..., 5] * a), infer=options)
        pyro.sample("k", dist.Categorical(logits=theta[..., 3:5] * (1 + a[..., None])))

    return guide


def estimates(count, particles=1, site=None, **options):
    """Independent estimates at once: each element of an outer plate has its own parameters."""
    theta = THETA.expand(count, 1, -1).clone().requires_grad_()
    copies = pyro.plate("copies", count, dim=-2)
    elbo = dg.SurrogateELBO(particles, max_plate_nesting=2, **options)
    for _ in range(3):  # A decaying baseline needs earlier steps.
        loss = elbo.differentiable_loss(copies(model), copies(layered_guide(theta, **site or {})))
    return torch.autograd.grad(loss, theta)[0][:, 0]


def assert_unbiased(draws, exact):
    error = draws.std(0) / math.sqrt(len(draws))
    assert ((draws.mean(0) - exact).abs() < 4 * error).all()
    assert error.max() < 0.02 * exact.abs().max()


UNBIASED = {
    "score function": {},
    "decaying": {"site": {"baseline": {"use_decaying_avg_baseline": True, "baseline_beta": 0.5}}},
    "value": {"site": {"baseline": {"baseline_value": torch.tensor(-2.0)}}},
    "leave one out": {"particles": 3, "baseline": "leave_one_out"},
    "vectorised": {"particles": 3, "baseline": "leave_one_out", "vectorize_particles": True},
    "disarm": {"estimator": "disarm"},
    "disarm by site": {
        "site": {"estimator": "disarm"},
        "particles": 2,
        "vectorize_particles": True,
    },
}


@pytest.mark.parametrize("name", UNBIASED)
def test_mean_is_exact_and_variance_is_lower(name):
    theta = THETA.clone().requires_grad_()
    exact = exact_gradient(model, layered_guide(theta), SUPPORTS, theta)
    draws = estimates(80_000, **UNBIASED[name])
    assert_unbiased(draws, exact)
    if name != "score function":
        plain = estimates(10_000, UNBIASED[name].get("particles", 1))
        assert draws.var(0).sum() < 0.8 * plain.var(0).sum()


@pytest.mark.parametrize(
    "options", [{"estimator": "disarm"}, {"num_particles": 2, "baseline": "leave_one_out"}]
)
@pytest.mark.slow
def test_sites_and_costs_that_exist_on_one_branch_only(options):
    theta = torch.tensor([0.5, -0.5], requires_grad=True)

    def program():
        if pyro.sample("go", dist.Bernoulli(logits=theta[0])):
            dg.add_cost("cost", 2 + pyro.sample("z", dist.Bernoulli(logits=theta[1])))

    (exact,) = torch.autograd.grad(theta[0].sigmoid() * (2 + theta[1].sigmoid()), theta)
    elbo = dg.SurrogateELBO(**options)
    losses = (elbo.surrogate_loss(program) for _ in range(400))
    draws = torch.stack([torch.autograd.grad(loss, theta)[0] for loss in losses])
    assert ((draws.mean(0) - exact).abs() < 3.5 * draws.std(0) / 20).all()


def test_disarm_is_exact_for_one_fair_coin_and_survives_a_certain_one(device):
    logits = torch.tensor([0.0, math.inf], device=device, requires_grad=True)

    def program():
        z = pyro.sample(
            "z", dist.Bernoulli(logits=logits).to_event(1), infer={"estimator": "disarm"}
        )
        dg.add_cost("cost", 8 * z.sum())

    dg.surrogate_loss(program).backward()
    assert logits.grad.tolist() == [2, 0]


@pytest.mark.parametrize("noise", [random.random, np.random.rand])
def test_disarm_gives_way_to_the_generators_of_python_and_numpy(noise):
    logit = torch.tensor(0.0, requires_grad=True)

    def program():
        dg.add_cost("cost", pyro.sample("z", dist.Bernoulli(logits=logit + noise())))

    with pytest.warns(UserWarning, match="in place of 'disarm'"):
        dg.SurrogateELBO(estimator="disarm").surrogate_loss(program)


def test_disarm_gives_way_where_the_guide_has_noise_of_its_own():
    logit = torch.tensor(0.0, requires_grad=True)

    def program():
        dg.add_cost(
            "cost", 4 * pyro.sample("z", dist.Bernoulli(logits=logit + torch.randn(()))) + 1
        )

    with pytest.warns(UserWarning, match="'z' uses 'score_function' in place of 'disarm'"):
        loss = dg.SurrogateELBO(estimator="disarm").surrogate_loss(program)
    pyro.set_rng_seed(0)
    noise, z = torch.randn(()), (loss.detach() - 1) / 4
    torch.testing.assert_close(torch.autograd.grad(loss, logit)[0], loss * (z - noise.sigmoid()))


@pytest.mark.parametrize("estimator", ["score_function", "disarm", "gumbel_softmax"])
def test_guide_messenger_gives_what_a_plain_guide_does(estimator):
    def posterior(prior):
        return dist.Bernoulli(logits=prior.logits + pyro.param("shift", torch.tensor(0.3)))

    class Messenger(poutine.guide.GuideMessenger):
        def get_posterior(self, name, prior):
            return posterior(prior)

    def chain(make=lambda prior: prior, observe=True):
        a = pyro.sample("a", make(dist.Bernoulli(logits=THETA[0])))
        b = pyro.sample("b", make(dist.Bernoulli(logits=2 * a - 1)))
        if observe:
            pyro.sample("y", dist.Normal(a + b, 1.0), obs=Y[0])

    elbo = dg.SurrogateELBO(4, estimator=estimator)
    expected = step(elbo, chain, lambda: chain(posterior, observe=False))
    assert_same(step(elbo, chain, Messenger(chain)), expected)


def test_score_function_may_be_chosen_for_a_continuous_site():
    loc = torch.zeros(20_000, requires_grad=True)

    def program():
        with pyro.plate("copies", len(loc)):
            z = pyro.sample("z", dist.Normal(loc, 1.0), infer={"estimator": "score_function"})
            dg.add_cost("step", z > 0)

    dg.surrogate_loss(program).backward()
    assert loc.grad.mean().item() == pytest.approx(1 / math.sqrt(2 * math.pi), abs=0.015)


@pytest.mark.parametrize("kind", ["decaying", "value", "network", "both"])
def test_baselines_match_pyros(kind):
    network = torch.nn.Linear(3, 2)

    def guide():
        pyro.module("network", network)
        options = {
            "decaying": {"use_decaying_avg_baseline": True, "baseline_beta": 0.6},
            "value": {"baseline_value": pyro.param("level", torch.ones(2))},
            "network": {"nn_baseline": network, "nn_baseline_input": pyro.param("x", THETA[:3])},
        }
        options["both"] = options["decaying"] | options["network"]
        with pyro.plate("rows", 2):
            q = dist.Bernoulli(logits=pyro.param("logits", THETA[:2]))
            pyro.sample("b", q, infer={"baseline": options[kind]})

    def prior():
        with pyro.plate("rows", 2):
            pyro.sample("y", dist.Normal(pyro.sample("b", dist.Bernoulli(0.2)), 1.0), obs=Y)

    def third_step(elbo, **how):
        pyro.clear_param_store()
        return [step(elbo, prior, guide, seed=seed, **how) for seed in range(3)][-1]

    expected = third_step(infer.TraceGraph_ELBO(2))
    assert_same(third_step(dg.TraceGraph_ELBO(2)), expected)
    assert_same(third_step(dg.TraceGraph_ELBO(2), by="differentiable_loss"), expected)


def test_decaying_baseline_learns_a_programs_cost_across_batch_sizes(device):
    logit = torch.zeros((), device=device, requires_grad=True)

    def program(size):
        with pyro.plate("rows", size):
            z = pyro.sample("z", dist.Bernoulli(logits=logit))
            dg.add_cost("cost", 7 + 0 * z)

    elbo = dg.SurrogateELBO(baseline={"use_decaying_avg_baseline": True, "baseline_beta": 0.1})
    for size in (4, 3, 4, 3, 4, 3):
        (gradient,) = torch.autograd.grad(elbo.surrogate_loss(program, size), logit)
    assert gradient.abs().item() < 1e-3


@pytest.mark.parametrize("family", [dist.Bernoulli, dist.OneHotCategorical])
@pytest.mark.parametrize("straight_through", [False, True])
def test_gumbel_softmax_nears_the_exact_gradient_as_it_cools(family, straight_through):
    logits, payoff = THETA[:3].clone().requires_grad_(), torch.tensor([3.0, -1.0, 1.0])
    (exact,) = torch.autograd.grad(family(logits=logits).mean @ payoff, logits)

    def program():
        with pyro.plate("copies", 100_000), poutine.scale(scale=1e-5):
            fn = family(logits=logits)
            z = pyro.sample("z", fn.to_event(1) if family is dist.Bernoulli else fn)
            dg.add_cost("payoff", z @ payoff)
        assert bool(((z == 0) | (z == 1)).all()) == straight_through

    def bias(temperature):
        elbo = dg.SurrogateELBO(
            estimator="gumbel_softmax", temperature=temperature, straight_through=straight_through
        )
        return (torch.autograd.grad(elbo.surrogate_loss(program), logits)[0] - exact).abs().max()

    assert bias(torch.tensor(0.1)) < 0.025 < 0.1 < bias(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_straight_through_loss_is_the_discrete_elbo(device, dtype):
    probs = torch.tensor([0.0, 0.3, 0.7], device=device, dtype=dtype)
    options = {"estimator": "gumbel_softmax", "straight_through": True}
    drawn = {}

    def program(k, b):
        drawn["k"] = pyro.sample("k", dist.OneHotCategorical(logits=k), infer=options)
        drawn["b"] = pyro.sample("b", dist.Bernoulli(b).mask(probs > 0).to_event(1), infer=options)

    def prior():
        program(torch.zeros_like(probs), 0.1 + probs)

    def guide():
        program(pyro.param("logits", probs.log()), pyro.param("probs", 0.2 + probs))

    loss, gradients = step(dg.SurrogateELBO(), prior, guide)
    assert all(value.dtype == dtype for value in drawn.values())
    with pyro.validation_enabled(False):
        data = dict(drawn)
        q, p = (poutine.trace(poutine.condition(f, data)).get_trace() for f in (guide, prior))
        expected = (q.log_prob_sum() - p.log_prob_sum()).item()
    assert loss == pytest.approx(expected, abs=4 * torch.finfo(dtype).eps)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize(
    "fn, options, message",
    [
        (dist.Bernoulli(0.5), {"estimator": "rebar"}, "Unknown estimator 'rebar' at site 'z'"),
        (dist.Categorical(Y.exp()), {"estimator": "gumbel_softmax"}, "'z'.*OneHotCategorical"),
        (dist.Normal(0.0, 1.0), {"estimator": "disarm"}, "'z' is Normal.*only Bernoulli"),
        (dist.Bernoulli(0.5), {"temperature": 0}, "temperature at site 'z'"),
        (None, {"baseline": {"beta": 0.5}}, r"\['beta'\] at site 'z'"),
        (None, {"baseline": "leave_one_out"}, "'z' needs 2 or more particles"),
        (None, {"baseline": {"baseline_value": Y}}, r"site 'z'.*shape \(2,\)"),
        (None, {"baseline": {"baseline_value": Y, "nn_baseline": abs}}, "'z', not both"),
    ],
)
def test_bad_options_name_the_site(fn, options, message):
    fn = fn or dist.Bernoulli(torch.tensor(0.5, requires_grad=True))
    with pytest.raises(ValueError, match=message):
        dg.surrogate_loss(lambda: pyro.sample("z", fn, infer=options))


@pytest.mark.parametrize(
    "options",
    [{"estimator": "x"}, {"temperature": -1}, {"baseline": "leave_one_out"}, {"num_particles": 0}],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError):
        dg.SurrogateELBO(**options)
