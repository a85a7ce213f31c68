"""Added costs, their flat sum, and how it grows with the number of sites."""

import sys

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from torch.utils._python_dispatch import TorchDispatchMode

import pyro_devguide as dg
from tests.support import simdevice
from tests.support.elbo import step


@pytest.mark.parametrize("where", ["model", "guide"])
@pytest.mark.parametrize(
    "elbo",
    [
        dg.SurrogateELBO(),
        dg.TraceMeanField_ELBO(2, vectorize_particles=True),
        dg.TraceEnum_ELBO(strict_enumeration_warning=False),
        infer.Trace_ELBO(),
    ],
    ids=lambda elbo: type(elbo).__name__,
)
def test_a_cost_adds_to_the_loss_under_plates_masks_and_scales(elbo, where):
    def program(name):
        rows, mask = pyro.plate("rows", 6, subsample=torch.arange(3)), torch.arange(3) != 1
        with rows, poutine.scale(scale=0.25), poutine.mask(mask=mask):
            if name == where:
                dg.add_cost("penalty", pyro.param("w", torch.tensor(3.0)) ** 2)

    loss, gradients = step(elbo, lambda: program("model"), lambda: program("guide"))
    assert (loss, gradients["w"].item()) == pytest.approx((9, 6))


def test_a_program_costs_only_what_it_adds():
    loc = torch.tensor(1.0, requires_grad=True)

    def program(weight, *, program):
        z = pyro.sample("z", dist.Normal(loc, 1e-9))
        pyro.sample("known", dist.Normal(0.0, 1.0), obs=torch.tensor(5.0))
        dg.add_cost("vector", weight * z * torch.ones(2, 3))
        dg.add_cost("number", program)
        pyro.factor("reward", z)

    loss = dg.surrogate_loss(program, 2.0, program=4)
    loss.backward()
    assert (loss.shape, loss.item(), loc.grad.item()) == ((), pytest.approx(15), 11)
    assert dg.surrogate_loss(lambda: None) == 0


def test_misuse_of_costs():
    dg.add_cost("outside inference", 1.0)
    with pytest.raises(TypeError, match="'c' must be a real tensor or a number, not list"):
        dg.add_cost("c", [1.0])
    with pytest.raises(RuntimeError, match="Multiple sample sites named 'c'"):
        dg.surrogate_loss(lambda: [dg.add_cost("c", 1.0) for _ in range(2)])
    with pytest.raises(ValueError, match="invalid log_prob shape"):
        elbo = dg.SurrogateELBO(3, vectorize_particles=True)
        elbo.surrogate_loss(lambda: dg.add_cost("taken for particles", torch.ones(3)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_scaled_and_summed_in_float32(device, dtype):
    def program():
        with poutine.scale(scale=1000.0):
            dg.add_cost("large", torch.full([3], 128.0, dtype=dtype, device=device))
        dg.add_cost("small", torch.ones((), dtype=dtype, device=device))

    loss = dg.surrogate_loss(program)
    assert (loss.item(), loss.dtype, loss.device) == (384_001, torch.float32, device)


def test_costs_on_several_devices_and_dtypes(sim):
    logits = torch.zeros(2, device=sim, requires_grad=True)
    places = [(sim, torch.float16), ("sim:1", torch.float32), ("cpu", torch.float64)]

    def program():
        with pyro.plate("rows", 2):
            z = pyro.sample("z", dist.Bernoulli(logits=logits))
            for i, place in enumerate(places):
                dg.add_cost(f"cost_{i}", (2 * z - 1).to(*place))

    loss = dg.surrogate_loss(program)
    loss.backward()
    assert loss.dtype == torch.float64
    assert logits.grad.tolist() == [1.5, 1.5]


def chain(length, shift):
    z = 0.0
    for t in range(length):
        z = pyro.sample(f"z_{t}", dist.Bernoulli(logits=z + shift))


def plated_chain(length, shift):
    z = 0.0
    for t in range(length):
        with pyro.plate(f"rows_{t}", 2):
            z = pyro.sample(f"z_{t}", dist.Bernoulli(logits=z + shift))


def independent(length, shift):
    for t in range(length):
        pyro.sample(f"z_{t}", dist.Bernoulli(logits=shift))


def two_recurrences(length, shift):
    states = [0.0, 0.0]
    for t in range(length):
        states[t % 2] = states[t % 2] / 2 + pyro.sample(f"z_{t}", dist.Bernoulli(logits=shift))
        dg.add_cost(f"cost_{t}", states[t % 2])


def coupled_chains(length, shift):
    a = b = 0.0
    for t in range(length):
        fn = dist.Bernoulli(logits=a - b + shift)
        a, b = pyro.sample(f"a_{t}", fn), pyro.sample(f"b_{t}", fn)


def branching(length, shift):
    for t in range(length):
        if pyro.sample(f"z_{t}", dist.Bernoulli(logits=shift)):
            shift = shift + 0


class CountOperators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    "program", [independent, chain, plated_chain, two_recurrences, coupled_chains, branching]
)
def test_operators_grow_linearly(program):
    def count(length):
        shift = torch.tensor(0.1, requires_grad=True)
        with CountOperators() as counter, pyro.validation_enabled(False):
            dg.SurrogateELBO().loss_and_grads(
                lambda: program(length, shift.detach()), lambda: program(length, shift)
            )
        return counter.count

    assert count(100) < 5.3 * count(20)


@pytest.mark.parametrize("estimator", ["score_function", "gumbel_softmax", "disarm"])
def test_one_sync_per_step(sim, estimator):
    def guide():
        independent(30, pyro.param("shift", lambda: torch.zeros((), device=sim)))

    shift = torch.ones((), device=sim)
    elbo = dg.SurrogateELBO(2, estimator=estimator, baseline="leave_one_out")
    with pyro.validation_enabled(False):
        step(elbo, lambda: independent(30, shift), guide)
        with simdevice.count_syncs() as syncs:
            elbo.loss_and_grads(lambda: independent(30, shift), guide)
    assert syncs == {"item": 1}


@pytest.mark.parametrize("estimator", ["score_function", "gumbel_softmax", "disarm"])
def test_graph_depth_is_constant(estimator):
    def depth(length):
        shift = torch.tensor(0.1, requires_grad=True)
        loss = dg.SurrogateELBO(estimator=estimator).differentiable_loss(
            lambda: independent(length, 0.0), lambda: independent(length, shift)
        )
        level, count = {loss.grad_fn}, 0
        while level := {child for node in level for child, _ in node.next_functions if child}:
            count += 1
        return count

    assert depth(100) == depth(3)


def test_a_long_chain_needs_no_deep_stack():
    shift, limit = torch.tensor(0.1, requires_grad=True), sys.getrecursionlimit()
    sys.setrecursionlimit(300)
    try:
        dg.SurrogateELBO().loss_and_grads(lambda: chain(600, 0.0), lambda: chain(600, shift))
    finally:
        sys.setrecursionlimit(limit)
    assert shift.grad.isfinite()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_priors_of_python_numbers_follow_the_data(device, dtype):
    def model(y):
        z = pyro.sample("z", dist.Bernoulli(0.3))
        dg.add_cost("number", 1.0)
        pyro.sample("y", dist.Normal(z * y, 1.0), obs=y)
        drawn.append(z)

    def guide(y):
        pyro.sample("z", dist.Bernoulli(logits=pyro.param("logit", lambda: torch.zeros(()))))

    drawn, y = [], torch.ones((), device=device, dtype=dtype)
    losses = dg.SurrogateELBO().differentiable_loss(model, guide, y), dg.surrogate_loss(model, y)
    assert {(x.device, x.dtype) for x in (*losses, drawn[-1])} == {(device, dtype)}
