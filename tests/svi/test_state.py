"""What a step assigns to Python's objects: a captured step leaves what an eager one would."""

import collections
import copy
import types
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.distributions import constraints

import pyro_devguide as dg
from tests.support.paths import Y, adam, runs_model

pytestmark = pytest.mark.usefixtures("no_compiler")
Pair = collections.namedtuple("Pair", "first second")
last_spread = None


def observe(mean, spread=1.0):
    pyro.sample("y", dist.Normal(mean, spread).expand([3]).to_event(1), obs=Y)


def raw():
    return pyro.param("raw", lambda: torch.tensor([0.3]))


class Kept(torch.nn.Module):
    def forward(self):
        self.spread = pyro.param("spread", torch.ones(()), constraint=constraints.positive)
        observe(raw(), self.spread)

    def left(self):
        return self.spread, self.spread.unconstrained()


class Global:
    def __call__(self):
        global last_spread
        last_spread = raw().exp()
        observe(0.0, last_spread)

    def left(self):
        return last_spread


class Logged:
    def __init__(self):
        self.stats = {}

    def __call__(self):
        self.stats["mean"], self.stats["square"] = raw().item(), float(raw().detach() ** 2)
        self.stats["is_large"] = raw() > 1
        observe(raw())

    def left(self):
        return dict(self.stats)


class Objects:
    def __call__(self):
        self.prior = dist.Normal(raw(), raw().exp())
        self.pair = Pair(self.prior, types.SimpleNamespace(scales=[self.prior.scale, 2]))
        observe(self.prior.loc, self.prior.scale)

    def left(self):
        assert self.pair.first is self.prior and self.pair.second.scales[0] is self.prior.scale
        return self.prior.log_prob(Y), self.pair.second.scales


class View:
    """It follows the update, as it shares the parameter's memory, and is read at the next step."""

    wide = Y

    def __call__(self):
        observe(raw() + self.wide.detach())
        self.wide = raw().expand(3)

    def left(self):
        return self.wide


class Average:
    def __init__(self):
        self.average = torch.zeros(1)

    def __call__(self):
        self.average = 0.9 * self.average + 0.1 * raw().detach()
        observe(raw() + self.average)

    def left(self):
        return self.average


class Buffer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(1))

    forward, left = Average.__call__, Average.left


class Selected:
    """What is kept has no fixed shape, so each mask has a graph of its own."""

    def __call__(self):
        self.large = (Y + raw())[Y > 1]
        observe(raw())

    def left(self):
        return self.large


class Counter:
    def __init__(self):
        self.calls, self.weight = 0, 0.1

    def __call__(self):
        self.calls += 1
        self.weight *= 1.05
        observe(raw() * self.weight, 1.0 if self.calls < 9 else 2.0)

    def left(self):
        assert type(self.calls) is int
        return self.calls, self.weight


class Closure:
    def __init__(self):
        total = 0.0

        def add(number):
            nonlocal total
            total = total + number
            return total

        self.add = add

    def __call__(self):
        observe(raw() + 0.01 * self.add(raw().item()))

    def left(self):
        return self.add(0.0)


class Delayed:
    """The gradient passes through the autograd graphs of the two steps before."""

    def __init__(self):
        self.older = self.newer = None

    def __call__(self):
        now = 2 * raw() + 1
        observe(now if self.older is None else (self.older + now) / 2)
        self.older, self.newer = self.newer, now

    def left(self):
        return self.newer


class Memo:
    """A distribution serves the end of one step and the start of the next, as in GPyTorch."""

    def __init__(self):
        self.memo = {}

    def prior(self):
        if ("prior", ()) not in self.memo:
            self.memo["prior", ()] = dist.MultivariateNormal(raw().expand(3) * 2, torch.eye(3))
        return self.memo["prior", ()]

    def __call__(self):
        pyro.factor("before", self.prior().log_prob(Y) + self.prior().precision_matrix.sum())
        self.memo = {}
        pyro.factor("after", self.prior().log_prob(Y + 1))

    def left(self):
        return self.prior().mean


def detached(value):
    leaves, form = torch.utils._pytree.tree_flatten(value)
    copies = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in leaves]
    return torch.utils._pytree.tree_unflatten(copies, form)


def trained(make_svi, kind, steps=24):
    pyro.clear_param_store()
    model = kind()
    elbo = pyro.infer.Trace_ELBO(retain_graph=True)
    svi = make_svi(model, lambda: None, adam(), elbo)
    return svi, [(svi.step(), detached(model.left())) for _ in range(steps)]


def at_once(*args):
    return dg.SVI(*args, compile=True)


KINDS = [Kept, Global, Logged, Objects, View, Average, Counter, Closure, Delayed, Memo]
KINDS += [Buffer, Selected]


@pytest.mark.parametrize("kind", KINDS)
def test_each_step_leaves_what_pyros_does(kind):
    _, expected = trained(pyro.infer.SVI, kind)
    svi, found = trained(at_once, kind)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert svi.compiled and not runs_model(svi.step), svi.explain()


@pytest.mark.parametrize("kind", [Logged, Average])
def test_so_does_native_code(kind, monkeypatch):
    monkeypatch.delenv("CC")
    svi, found = trained(at_once, kind)
    torch.testing.assert_close(found, trained(pyro.infer.SVI, kind)[1], rtol=1e-4, atol=1e-5)
    assert "native" in svi.explain()


def test_tensors_that_the_user_collects_keep_their_values():
    model = Kept()
    svi, spreads = at_once(model, lambda: None, adam(), dg.Trace_ELBO()), []
    for _ in range(8):
        svi.step()
        spreads.append(model.spread)
    assert len({each.item() for each in spreads}) == 8
    with pytest.raises(RuntimeError, match="has had its backward pass"):
        model.spread.backward()


def test_a_carried_value_that_the_user_replaces_is_taken_up():
    paths = []
    for make in (pyro.infer.SVI, at_once):
        pyro.clear_param_store()
        model = Average()
        svi, losses = make(model, lambda: None, adam(), dg.Trace_ELBO()), []
        for step in range(20):
            model.average = {8: torch.ones(1), 14: torch.ones(3)}.get(step, model.average)
            losses.append(svi.step())
        paths.append(losses)
    assert paths[1] == pytest.approx(paths[0], rel=1e-4)


def test_an_attribute_that_gets_the_same_value_is_set_again_after_the_user_resets_it():
    class Flagged:
        def __call__(self):
            self.has_run = True
            observe(raw())

    model = Flagged()
    svi = at_once(model, lambda: None, adam(), dg.Trace_ELBO())
    for step in range(12):
        model.has_run = step < 6
        svi.step()
        assert model.has_run


def test_a_kept_draw_is_the_one_that_the_loss_used():
    class Noisy:
        def __call__(self):
            self.z = dist.Gamma(raw().exp(), 1.0).rsample()
            pyro.factor("cost", -self.z.sum())

    model = Noisy()
    svi = at_once(model, lambda: None, adam(), dg.Trace_ELBO())
    assert all(svi.step() == pytest.approx(model.z.item()) for _ in range(8)) and svi.compiled


def test_under_a_torch_optimiser_a_kept_tensor_can_join_the_loss():
    class Penalised:
        def __call__(self):
            self.z = dist.Normal(raw(), 1.0).rsample()
            pyro.factor("cost", -self.z.square().sum())

    model, elbo = Penalised(), dg.JitTrace_ELBO()
    for _ in range(6):
        loss = elbo.differentiable_loss(model, bool) + 3 * model.z.sum()
        (gradient,) = torch.autograd.grad(loss, raw())
        torch.testing.assert_close(gradient, 2 * model.z.detach() + 3)
    assert "captured" in elbo.explain()


@pytest.mark.parametrize(
    "value",
    [lambda z: lambda: z, lambda z: copy.copy(collections.deque([z]))],
    ids=["closure", "deque"],
)
def test_what_cannot_be_rebuilt_keeps_the_step_eager(value):
    holder = types.SimpleNamespace(last=None)

    def model():
        holder.last = value(raw() * 2)
        observe(raw())

    svi = at_once(model, lambda: None, adam(), dg.Trace_ELBO())
    with pytest.warns(dg.CaptureWarning, match="each step changes holder.last"):
        for _ in range(5):
            svi.step()


def test_a_selection_that_is_kept_is_never_a_stand_in():
    holder = types.SimpleNamespace(positive=None)

    def model(y):
        holder.positive = y[y > 0]
        observe(raw() + holder.positive.sum())

    svi = at_once(model, lambda y: None, adam(), dg.Trace_ELBO())
    with warnings.catch_warnings(action="ignore", category=dg.CaptureWarning):
        for y in torch.randn(12, 5):
            svi.step(y)
            assert type(holder.positive) is torch.Tensor and holder.positive.equal(y[y > 0])


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_copy_of_a_number_that_the_user_changes_now_and_then(reads_first):
    def run(make):
        pyro.clear_param_store()
        held = types.SimpleNamespace(given=1.0, copy=1.0) if reads_first else Logged()

        def model():
            before = held.copy if reads_first else 0.0
            held.copy = held.given * 1
            observe(raw() + before, held.copy)

        svi, seen = make(model, lambda: None, adam(), dg.Trace_ELBO()), []
        for step in range(200):
            held.given = 1.0 + step // 45
            seen += svi.step(), held.copy
        return seen

    assert run(dg.SVI) == pytest.approx(run(pyro.infer.SVI), rel=1e-4)
