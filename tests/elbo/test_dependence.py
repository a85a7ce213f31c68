"""Each site is weighted by all the costs downstream of it, and by no others."""

import copy

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro import infer, poutine

import pyro_devguide as dg
from pyro_devguide.capture.record import interpose
from pyro_devguide.elbo.ancestry import Ancestry, union
from pyro_devguide.elbo.costs import Cost
from pyro_devguide.elbo.downstream import downstream_costs
from tests.support.elbo import assert_same, bits, exact_gradient, mean_gradient, step

TABLE = torch.tensor([1.0, 4.0])


def written(write):
    def route(z):
        buffer = torch.zeros(2)
        view = buffer[1]
        write(buffer, z)
        return view

    return route


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


TRACKED = {
    "arithmetic": lambda z: 3 * z + 1,
    "index": lambda z: TABLE[z.long()],
    "index, then views": lambda z: TABLE[None, z.long()].view(1, 1).detach().data.exp(),
    "gather": lambda z: TABLE[z.long()[None]],
    "where": lambda z: torch.where(z > 0, 2.0, -1.0),
    "keyword": lambda z: torch.add(TABLE, other=z),
    "stack": lambda z: torch.stack([z, z]),
    "constructor": lambda z: torch.tensor([z, 1.0]),
    "new_tensor": lambda z: TABLE.new_tensor([[z]]),
    "data": lambda z: z.data + 1,
    "deepcopy": copy.deepcopy,
    "parameter": lambda z: torch.nn.Parameter(z, requires_grad=False) * 2,
    "setitem": written(lambda buffer, z: buffer.__setitem__(1, z)),
    "setitem at z": written(lambda buffer, z: buffer.__setitem__(z.long(), 5.0)),
    "write through index": written(lambda buffer, z: buffer[z.long()].add_(3)),
    "add_": written(lambda buffer, z: buffer.add_(z)),
    "out": written(lambda buffer, z: torch.add(TABLE, z, out=buffer)),
    "foreach": written(lambda buffer, z: torch._foreach_add_([buffer], [z.expand(2)])),
    "function": Doubled.apply,
    "inference mode": torch.inference_mode()(lambda z: z.to(torch.float64).reshape(1)),
    "one_hot": lambda z: torch.nn.functional.one_hot(z.long(), 2) * TABLE,
    "vmap": lambda z: torch.vmap(torch.exp)(z[None]),
    "sparse": lambda z: (z + TABLE).to_sparse().to_dense(),
}
ESCAPING = {
    "if": lambda z: torch.tensor(3.0 if z else 0.0),
    "item": lambda z: torch.tensor(z.item()),
    "float": lambda z: torch.tensor(float(z)),
    "list index": lambda z: [TABLE[0], TABLE[1]][z.long()],
    "tolist": lambda z: torch.tensor(z[None].tolist()),
    "numpy": lambda z: torch.from_numpy(z[None].numpy() + 1),
    "asarray": lambda z: torch.tensor(np.asarray(z) * 2),
    "format": lambda z: torch.tensor(float(f"{z:.0f}")),
    "equal": lambda z: torch.tensor(float(torch.equal(z, TABLE[0]))),
    "legacy constructor": lambda z: torch.Tensor([z]),
    "size": lambda z: torch.tensor(float(len(torch.zeros(z.long())))),
    "slice": lambda z: torch.tensor(float(len(TABLE[: z.long()]))),
    "mask": lambda z: torch.tensor(float(len(TABLE[TABLE * z > 2]))),
    "scalar mask": lambda z: torch.tensor(float(len(TABLE[z > 0]))),
    "classes": lambda z: torch.tensor(float(len(torch.nn.functional.one_hot(z.long())))),
    "nonzero": lambda z: torch.tensor(float(len(z[None].nonzero()))),
}


@pytest.mark.parametrize("route", [*TRACKED, *ESCAPING])
def test_every_route_from_a_value_to_a_cost(route):
    logit = torch.tensor(0.3, requires_grad=True)

    def program(value):
        dg.add_cost("before", 100.0)
        with poutine.replay(trace=fixed(z=value)):
            z = pyro.sample("z", dist.Bernoulli(logits=logit))
        cost = (TRACKED | ESCAPING)[route](z)
        dg.add_cost("cost", cost)
        dg.add_cost("after", TABLE[0] * 10 + z.new_zeros(()))
        costs.append(cost.sum().item())

    for value in (0.0, 1.0):
        costs = []
        (gradient,) = torch.autograd.grad(dg.surrogate_loss(program, value), logit)
        weight = costs[-1] + 10 * (route in ESCAPING)
        assert gradient.item() == pytest.approx(weight * (value - logit.sigmoid().item()), abs=1e-5)


def fixed(**values):
    trace = poutine.Trace()
    for name, value in values.items():
        trace.add_node(name, type="sample", is_observed=False, value=torch.tensor(value), infer={})
    return trace


def mixture():
    with pyro.plate("columns", 2, dim=-1), poutine.scale(scale=0.7):
        a = pyro.sample("a", dist.Bernoulli(0.4))
    c = pyro.sample("c", dist.Categorical(torch.ones(2)))
    with pyro.plate("rows", 3, dim=-2, subsample_size=2), pyro.plate("more", 1, dim=-3):
        b = pyro.sample("b", dist.Bernoulli(0.3))
        pyro.sample("y", dist.Normal(b + TABLE[c], 1.0), obs=torch.tensor(0.2))
    pyro.sample("x", dist.Normal(a.sum(-1, keepdim=True), 1.0), obs=torch.tensor(1.0))


def mixture_guide():
    theta = pyro.param("theta", torch.linspace(-1, 1, 7))
    with pyro.plate("columns", 2, dim=-1), poutine.scale(scale=0.7):
        pyro.sample("a", dist.Bernoulli(logits=theta[:2]))
    c = pyro.sample("c", dist.Categorical(logits=theta[2:4]))
    with pyro.plate("rows", 3, dim=-2, subsample_size=2) as rows, pyro.plate("more", 1, dim=-3):
        pyro.sample("b", dist.Bernoulli(logits=theta[4:][rows, None] + c))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [{}, {"num_particles": 3, "vectorize_particles": True}])
def test_same_draws_give_the_gradient_of_pyros_tracegraph(options, seed):
    expected = step(infer.TraceGraph_ELBO(**options), mixture, mixture_guide, seed=seed)
    for validate in (True, False):
        with pyro.validation_enabled(validate):
            actual = step(dg.TraceGraph_ELBO(**options), mixture, mixture_guide, seed=seed)
        assert_same(actual, expected)


def test_validation_changes_no_gradient():
    theta = torch.zeros(3, requires_grad=True)

    def program():
        z = pyro.sample("z", dist.Bernoulli(logits=theta[0]))
        with poutine.scale(scale=z + 1):
            dg.add_cost("scaled", theta[1] + 2)
        covariance = (z + 1) * torch.eye(2)
        pyro.sample("w", dist.MultivariateNormal(torch.zeros(2), covariance))
        dg.add_cost("unrelated", theta[2] + 50)

    gradients = []
    for validate in (True, False):
        pyro.set_rng_seed(0)
        with pyro.validation_enabled(validate):
            gradients += torch.autograd.grad(dg.surrogate_loss(program), theta)
    torch.testing.assert_close(*gradients)
    assert gradients[0][0].abs() <= 2


@pytest.mark.parametrize("bridge", ["site", "python"])
def test_elements_of_a_plate_that_meet_outside_it(bridge):
    theta = torch.tensor([0.3, -0.5], requires_grad=True)

    def program():
        rows = pyro.plate("rows", 2)
        with rows:
            z = pyro.sample("z", dist.Bernoulli(logits=theta))
        g = pyro.sample("g", dist.Bernoulli(logits=z.sum() - 1 if bridge == "site" else 0.0))
        cost = TABLE * (g if bridge == "site" else z.sum().item())
        with rows:
            dg.add_cost("cost", cost)
        return cost.sum()

    arguments = None, program, {"z": bits(2), "g": bits()}, theta
    torch.testing.assert_close(mean_gradient(*arguments), exact_gradient(*arguments))


def test_masked_auxiliary_and_branching_sites_are_unbiased():
    theta = torch.tensor([0.3, -0.5, 0.8, 0.1], requires_grad=True)
    mask = torch.tensor([True, False])

    def model():
        z = pyro.sample("z", dist.Bernoulli(0.2).expand([2]).mask(mask).to_event(1))
        k = pyro.sample("k", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(z.sum() + (3.0 if k else 0.0), 1.0), obs=TABLE[1])

    def guide():
        a = pyro.sample("a", dist.Bernoulli(logits=theta[0]), infer={"is_auxiliary": True})
        pyro.sample("z", dist.Bernoulli(logits=theta[1:3] + a).mask(mask).to_event(1))
        pyro.sample("k", dist.Bernoulli(logits=theta[3]))

    def unmasked(fn):
        return dist.Bernoulli(logits=fn.base_dist.base_dist.logits)

    mean = exact = 0
    for a in bits():
        for z in bits(2):
            for k in bits():
                replayed = poutine.replay(guide, trace=fixed(a=a.item(), z=z.tolist(), k=k.item()))
                trace = poutine.trace(replayed).get_trace()
                nodes = trace.nodes
                log_weight = nodes["a"]["fn"].log_prob(a) + nodes["k"]["fn"].log_prob(k)
                weight = (log_weight + unmasked(nodes["z"]["fn"]).log_prob(z).sum()).exp()
                joint = poutine.trace(poutine.replay(model, trace=trace)).get_trace()
                exact = exact + weight * (trace.log_prob_sum() - joint.log_prob_sum())
                with pyro.validation_enabled(False):
                    loss = dg.SurrogateELBO().differentiable_loss(model, replayed)
                mean = mean + weight.detach() * loss
    torch.testing.assert_close(mean, exact)
    torch.testing.assert_close(*(torch.autograd.grad(x, theta)[0] for x in (mean, exact)))


def test_guide_factor_for_draws_made_out_of_sight():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z, 1.0), obs=TABLE[1])

    def guide():
        q = dist.Normal(pyro.param("loc", torch.tensor(0.5)), 1.0)
        z = q.sample()
        pyro.factor("density", q.log_prob(z), has_rsample=False)
        pyro.sample("z", dist.Delta(z))
        scores.append((z - q.loc).item())

    scores = []
    loss, gradients = step(dg.SurrogateELBO(), model, guide)
    assert gradients["loc"].item() == pytest.approx(loss * scores[-1], rel=1e-5)


def test_tracking_starts_inside_the_programs_own_modes(device):
    logit = torch.zeros((), device=device, requires_grad=True)

    def program():
        with torch.device(device), torch.overrides.BaseTorchFunctionMode():
            z = pyro.sample("z", dist.Bernoulli(logits=logit))
        dg.add_cost("cost", 4 * z.item() - 2)

    dg.surrogate_loss(program).backward()
    assert logit.grad.item() == 1
    assert not torch.overrides.has_torch_function((logit,))


def test_without_torchs_hooks_every_value_counts_as_escaped(monkeypatch):
    monkeypatch.setattr(interpose, "AVAILABLE", False)
    theta = torch.tensor([0.3, -0.5], requires_grad=True)

    def program():
        z = pyro.sample("z", dist.Bernoulli(logits=theta[0]))
        cost = 3 * z + pyro.sample("w", dist.Bernoulli(logits=theta[1] + z))
        dg.add_cost("cost", cost)
        return cost

    arguments = None, program, {"z": bits(), "w": bits()}, theta
    torch.testing.assert_close(mean_gradient(*arguments), exact_gradient(*arguments))


@settings(max_examples=100)
@given(st.lists(st.lists(st.integers(0, 30), max_size=4), min_size=1, max_size=25))
def test_shared_sets_count_each_cost_once(parent_lists):
    nodes, members = [], []
    for number, parents in enumerate(parent_lists):
        node, inside = Ancestry(number), {number}
        for parent in (p % number for p in parents if number):
            node, inside = union(node, nodes[parent]), inside | members[parent]
        nodes.append(node)
        members.append(inside)
    values = [torch.tensor(2.0**i, dtype=torch.float64) for i in range(len(nodes))]
    costs = [Cost("", [""], v, False, ancestry=node) for v, node in zip(values, nodes, strict=True)]
    found = downstream_costs(costs, [frozenset()] * len(nodes), [])
    for number in range(len(nodes)):
        assert found[number] == sum(2**i for i, inside in enumerate(members) if number in inside)
