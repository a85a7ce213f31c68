"""Take one step of an ELBO and look at its gradients."""

import itertools

import pyro
import pytest
import torch
from pyro import poutine

import pyro_devguide as dg


def step(elbo, model, guide, *args, by="loss_and_grads", seed=0):
    """The loss, and the gradient of each parameter in the store."""
    params = pyro.get_param_store().named_parameters
    for _, param in params():
        param.grad = None
    pyro.set_rng_seed(seed)
    loss = getattr(elbo, by)(model, guide, *args)
    if torch.is_tensor(loss):
        loss.backward()
        loss = loss.item()
    return loss, {name: p.grad.clone() for name, p in params() if p.grad is not None}


def assert_same(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=1e-5, abs=1e-5)
    assert expected[1]
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-4, atol=1e-5)


def exact_gradient(model, guide, supports, params):
    """Differentiate the expected loss, summed over every value of the guide's discrete sites.

    It uses only Pyro. With no model, the guide is a cost program that returns its total cost.
    """
    expected = 0
    for values in itertools.product(*supports.values()):
        data = dict(zip(supports, values, strict=True))
        trace = poutine.trace(poutine.condition(guide, data)).get_trace()
        trace.compute_log_prob()
        weight = sum(trace.nodes[name]["fn"].log_prob(data[name]).sum() for name in data).exp()
        if model is None:
            loss = trace.nodes["_RETURN"]["value"]
        else:
            joint = poutine.trace(poutine.condition(model, data)).get_trace()
            loss = trace.log_prob_sum() - joint.log_prob_sum()
        expected = expected + weight * loss
    return torch.autograd.grad(expected, params)[0]


def bits(*shape):
    """Every tensor of zeros and ones of a shape."""
    count = torch.Size(shape).numel()
    return [torch.tensor(x).view(shape) for x in itertools.product([0.0, 1.0], repeat=count)]


def mean_gradient(model, guide, supports, params, **options):
    """The exact mean of the score-function estimate: replay each outcome, and weight it."""
    mean, elbo = 0, dg.SurrogateELBO(**options)
    for values in itertools.product(*supports.values()):
        data = {name: value.clone() for name, value in zip(supports, values, strict=True)}
        trace = poutine.trace(poutine.condition(guide, data)).get_trace()
        weight = sum(trace.nodes[name]["fn"].log_prob(data[name]).sum() for name in data).exp()
        fixed = poutine.Trace()
        for name, value in data.items():
            infer = trace.nodes[name]["infer"]
            fixed.add_node(name, type="sample", is_observed=False, value=value, infer=infer)
        replayed = poutine.replay(guide, trace=fixed)
        if model is None:
            loss = elbo.surrogate_loss(replayed)
        else:
            loss = elbo.differentiable_loss(model, replayed)
        mean = mean + weight.detach() * torch.autograd.grad(loss, params)[0]
    return mean
