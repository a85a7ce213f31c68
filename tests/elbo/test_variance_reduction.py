"""Analytic KL divergences and sticking-the-landing gradients."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions import constraints, transforms
from pyro.infer import autoguide

import pyro_devguide as dg
from tests.support.elbo import assert_same, step

MANY = {"num_particles": 40_000, "vectorize_particles": True}


@pytest.mark.parametrize("family", ["AutoNormal", "AutoDiagonalNormal"])
def test_analytic_kl_keeps_the_jacobian(family):
    def model():
        pyro.sample("z", dist.LogNormal(2.0, 0.5))

    start = autoguide.init_to_value(values={"z": torch.tensor(2.0).exp()})
    guide = getattr(autoguide, family)(model, init_loc_fn=start, init_scale=0.5)
    assert dg.TraceMeanField_ELBO().loss(model, guide) == pytest.approx(0, abs=1e-5)


def test_analytic_kl_has_no_noise_under_equal_masks_and_scales():
    def program(loc):
        with poutine.scale(scale=torch.tensor(3.0)):
            mask = torch.tensor([True, False, True])
            pyro.sample("z", dist.Normal(loc, 1.0).expand([3]).mask(mask).to_event(1))

    loss, gradients = step(
        dg.TraceMeanField_ELBO(),
        lambda: program(0.0),
        lambda: program(pyro.param("loc", torch.tensor(2.0))),
    )
    assert (loss, gradients["loc"].item()) == pytest.approx((12, 12))


@pytest.mark.parametrize("prior", ["scaled", "masked", "joint", "reordered"])
def test_analytic_kl_agrees_with_sampling_where_the_plain_formula_is_wrong(prior):
    def model():
        fn = dist.Normal(torch.zeros(2), 1.0)
        if prior == "reordered":
            fn = dist.Normal(pyro.sample("w", fn.to_event(1)), 1.0)
        elif prior == "masked":
            fn = fn.mask(torch.tensor([True, False]))
        fn = dist.MultivariateNormal(fn.loc, torch.eye(2)) if prior == "joint" else fn.to_event(1)
        with poutine.scale(scale=0.2 if prior in ("scaled", "joint") else 1.0):
            pyro.sample("z", fn)

    def guide():
        scale = pyro.param("scale", torch.tensor([1.5, 0.5]))
        z = pyro.sample("z", dist.Normal(1.0, scale).to_event(1))
        if prior == "reordered":
            pyro.sample("w", dist.Normal(z, 0.5).to_event(1))

    actual = step(dg.TraceMeanField_ELBO(**MANY), model, guide)
    expected = step(pyro.infer.Trace_ELBO(**MANY), model, guide)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.04)


def param(name, value, constraint=constraints.real):
    return pyro.param(name, torch.tensor(value), constraint=constraint)


def gaussian_chain(make):
    a = pyro.sample("a", dist.Normal(make("loc", 0.5), make("scale", 2.0)))
    pyro.sample("b", dist.Normal(make("slope", 0.7) * a, make("noise", 0.3)))


def multivariate(make):
    tril = make("tril", [[1.0, 0.0], [0.5, 2.0]], constraints.lower_cholesky)
    pyro.sample("z", dist.MultivariateNormal(make("loc", [1.0, 2.0]), scale_tril=tril))


def low_rank(make):
    factor, diagonal = make("factor", [[1.0], [0.5]]), make("diagonal", [1.0, 2.0])
    pyro.sample("z", dist.LowRankMultivariateNormal(torch.zeros(2), factor, diagonal))


def positive(make):
    with pyro.plate("rows", 2):
        pyro.sample("x", dist.LogNormal(make("loc", 0.5), make("scale", 0.7)))
        pyro.sample("y", dist.Gamma(make("shape", 3.0), make("rate", 2.0)))


@pytest.mark.parametrize("program", [gaussian_chain, multivariate, low_rank, positive])
def test_gradient_vanishes_at_the_posterior(program):
    def model():
        program(lambda name, value, constraint=None: torch.tensor(value))

    def largest(**options):
        loss, gradients = step(dg.SurrogateELBO(**options), model, lambda: program(param))
        assert loss == pytest.approx(0, abs=1e-5)
        return max(gradient.abs().max() for gradient in gradients.values())

    assert largest(sticking_the_landing=True) < 1e-5 < 0.1 < largest()


@pytest.mark.parametrize("family", ["AutoNormal", "AutoMultivariateNormal", "AutoNormalMessenger"])
def test_autoguides_stick_the_landing(family):
    def model():
        pyro.sample("z", dist.LogNormal(0.0, 0.5))

    start = autoguide.init_to_value(values={"z": torch.tensor(1.0)})
    guide = getattr(autoguide, family)(model, init_loc_fn=start, init_scale=0.5)
    _, gradients = step(dg.SurrogateELBO(sticking_the_landing=True), model, guide)
    assert max(gradient.abs().max() for gradient in gradients.values()) < 1e-5


def moving_edges():
    low = pyro.param("low", torch.tensor(0.5))
    pyro.sample("a", dist.Uniform(low, 3 * low))
    shift = transforms.AffineTransform(low, 1.0)
    pyro.sample("b", dist.TransformedDistribution(dist.Exponential(1.0), [shift]))


def conditional():
    gaussian_chain(param)


def noisy_conditional():
    a = pyro.sample("a", dist.Normal(param("loc", 0.5), 1.0))
    pyro.sample("b", dist.Normal(a + param("noise", 1.0) * torch.randn(a.shape), 1.0))


@pytest.mark.parametrize("guide", [moving_edges, conditional, noisy_conditional])
def test_sticking_the_landing_keeps_the_mean(guide):
    def model():
        pyro.sample("b", dist.Normal(pyro.sample("a", dist.Normal(0.0, 2.0)), 2.0))

    expected = step(pyro.infer.Trace_ELBO(**MANY), model, guide)
    actual = step(dg.SurrogateELBO(**MANY, sticking_the_landing=True), model, guide)
    assert actual[0] == pytest.approx(expected[0], abs=1e-4)
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=0.1)


@pytest.mark.parametrize("make", [transforms.affine_autoregressive, transforms.planar])
def test_flows_stick_the_landing_if_they_can_be_inverted(make):
    flow = make(2)
    base = dist.Normal(torch.zeros(2), 1.0).to_event(1)

    def guide():
        pyro.module("flow", flow)
        pyro.sample("z", dist.TransformedDistribution(base, [flow]))

    def model():
        pyro.sample("z", base)

    plain = step(dg.SurrogateELBO(), model, guide)
    stuck = step(dg.SurrogateELBO(sticking_the_landing=True), model, guide)
    if make is transforms.planar:
        assert_same(stuck, plain)
        return
    pyro.set_rng_seed(0)
    fn = dist.TransformedDistribution(base, [flow])
    score = torch.autograd.grad(fn.log_prob(fn.sample().clone()), list(flow.parameters()))
    assert math.isclose(stuck[0], plain[0], rel_tol=1e-5)
    for (name, _), part in zip(flow.named_parameters(), score, strict=True):
        key = f"flow$$${name}"
        torch.testing.assert_close(stuck[1][key], plain[1][key] - part, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "family",
    [
        "AutoNormal",
        "AutoDiagonalNormal",
        "AutoMultivariateNormal",
        "AutoLowRankMultivariateNormal",
        "AutoIAFNormal",
        "AutoGaussian",
        "AutoNormalMessenger",
        "AutoHierarchicalNormalMessenger",
    ],
)
def test_our_guides_keep_their_mean_gradient_with_other_noise(family):
    def model():
        pyro.sample("b", dist.LogNormal(pyro.sample("a", dist.Normal(0.0, 0.1)), 0.1))

    guide = getattr(dg, family)(model)
    guide()

    def difference(**options):
        plain, stuck = (
            step(dg.SurrogateELBO(**options, sticking_the_landing=stick), model, guide)[1]
            for stick in (False, True)
        )
        return max((plain[name] - stuck[name]).abs().max() for name in plain)

    assert difference(**MANY) < 0.05 * difference()
