"""Functions without ``test_`` in their names run on each of two ranks."""

import math
import os
from unittest import mock

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.optim import SGD, Adam, ClippedAdam, ExponentialLR
from torch.utils._python_dispatch import TorchDispatchMode

import pyro_devguide as dg
from tests.support.ranks import rank

ROWS = 7  # Three for one rank, and four for the other.
X = torch.linspace(-1, 2, ROWS, dtype=torch.float64)
Y = 1.5 * X + X.mul(5).cos()
BATCH = torch.tensor([5, 0, 3, 6, 1])


def regression(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(slope * x, noise), obs=y)


def local(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    rows = pyro.plate("rows", len(y))
    with rows:
        effect = pyro.sample("effect", dist.Normal(slope * x, 1.0))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))  # After draws of unequal length.
    with rows:
        pyro.sample("y", dist.Normal(effect, noise), obs=y)


def closed_over(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", ROWS) as rows:
        pyro.sample("y", dist.Normal(slope * X[rows], 1.0), obs=Y[rows])


def minibatched(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(y), subsample_size=5) as rows:
        effect = pyro.sample("effect", dist.Normal(slope * x[rows], 1.0))
        pyro.sample("y", dist.Normal(effect, 1.0), obs=y[rows])


def given_batch(x, y, rows):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", ROWS, subsample=rows):
        effect = pyro.sample("effect", dist.Normal(slope * x, 1.0))
        pyro.sample("y", dist.Normal(effect, 1.0), obs=y)


def mixture(x, y):
    with pyro.plate("components", 2):
        locs = pyro.sample("locs", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(y)):
        which = pyro.sample("which", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(locs[which.long()], 1.0), obs=y)


def by_hand(effect_loc):
    def guide(x, y):
        loc = pyro.param("loc", X.new_zeros(2))
        pyro.sample("slope", dist.Normal(loc[0], 0.5))
        with pyro.plate("rows", len(y)) as rows:
            pyro.sample("effect", dist.Normal(effect_loc(y, rows), 0.5))
        pyro.sample("noise", dist.LogNormal(loc[1], 0.5))

    return lambda model: guide


amortised = by_hand(lambda y, rows: pyro.param("gain", X.new_ones(())) * y)
indexed = by_hand(lambda y, rows: pyro.param("effects", torch.zeros_like(X))[rows])

CASES = {
    "regression": (regression, dg.AutoMultivariateNormal),
    "data in a closure": (closed_over, dg.AutoNormal),
    "local, mean field": (local, dg.AutoNormal),
    "local, joint": (local, dg.AutoMultivariateNormal),
    "local, Pyro's guide": (local, lambda model: pyro.infer.autoguide.AutoNormal(dg.placed(model))),
    "local, amortised": (local, amortised),
    "local, indexed by hand": (local, indexed),
    "local, messenger": (local, dg.AutoNormalMessenger),
    "minibatch": (minibatched, dg.AutoNormal),
    "given batch": (given_batch, dg.AutoNormal),
    "enumerated": (mixture, lambda model: dg.AutoNormal(poutine.block(model, hide=["which"]))),
}


def parameters():
    return {name: p.detach().cpu().clone() for name, p in pyro.get_param_store().named_parameters()}


def assert_same(one, other, **tolerances):
    torch.testing.assert_close(one, other, **(tolerances or {"rtol": 0, "atol": 0}))


def set_up(case):
    model, make_guide = CASES[case]
    args = (X[BATCH], Y[BATCH], BATCH) if model is given_batch else (X, Y)
    elbo = dg.TraceEnum_ELBO(max_plate_nesting=1) if model is mixture else dg.Trace_ELBO()
    return model, make_guide(model), elbo, args


def noted_step(case, compile):
    """One step of plain gradient descent, with the noise and the minibatch that it drew."""
    model, guide, elbo, args = set_up(case)
    svi = dg.SVI(model, guide, SGD({"lr": 0.01}), elbo, compile=compile, shard="rows")
    for _ in range(3):
        svi.step(*args)
    assert svi.compiled == compile, svi.explain()
    before = parameters()
    if compile:  # A graph draws all of a stream's noise at once. This divides it among the sites.
        loss = svi.step(*args)
        draws = [part for _, part in svi._router.current.step.inputs.drawn().values()]
    else:
        with NoteNoise() as noted:
            loss, draws = svi.step(*args), noted.draws
    return before, draws, loss, parameters()


class NoteNoise(TorchDispatchMode):
    """Notes Gaussian noise and permutations, or replaces them with those ``given``."""

    def __init__(self, given=()):
        super().__init__()
        self.draws, self.given = [], list(given)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op in (torch.ops.aten.normal_.default, torch.ops.aten.randperm.default):
            self.draws.append(result.copy_(self.given.pop(0)) if self.given else result.clone())
        return result


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "captured"])
@pytest.mark.parametrize("case", CASES)
def test_on_the_same_draws_the_gradient_is_that_of_one_process(ranks, case, compile):
    (before, draws, loss, after), (_, others, *outcome) = ranks(noted_step, case, compile)
    assert_same([loss, after], outcome)
    # The shards differ in length, so draws of equal shape are global, and must be equal.
    pairs = list(zip(draws, others, strict=True))
    assert all(torch.equal(a, b) for a, b in pairs if a.shape == b.shape)
    assert not any(torch.isin(a, b).any() for a, b in pairs if a.shape != b.shape)
    whole = [a if a.shape == b.shape else torch.cat([a, b]) for a, b in pairs]

    model, guide, _, args = set_up(case)
    elbo = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1) if model is mixture else Trace_ELBO()
    alone = pyro.infer.SVI(dg.placed(model), guide, SGD({"lr": 0.01}), elbo)
    alone.step(*args)
    for name, parameter in pyro.get_param_store().named_parameters():
        parameter.data.copy_(before[name])
    with NoteNoise(whole) as noted:
        assert alone.step(*args) == pytest.approx(loss, rel=1e-6)
    assert len(noted.draws) == len(whole)
    assert_same(parameters(), after, rtol=1e-6, atol=1e-8)
    assert not any(torch.equal(before[name], after[name]) for name in before)


def many_sites(x, y):
    total = sum(pyro.sample(f"w{i}", dist.Normal(0.0, 1.0)) * x**i for i in range(20))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(total, 100.0), obs=y)


OPTIMISERS = {
    "Adam": lambda: Adam({"lr": 0.05}),
    "clipped": lambda: ClippedAdam({"lr": 0.05, "lrd": 0.9, "clip_norm": 0.5}),
    "by name": lambda: SGD(lambda name: {"lr": 1e-6 * len(name), "momentum": 0.5}),
    "scheduled": lambda: ExponentialLR(
        {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.05}, "gamma": 0.5}
    ),
}


def point_estimate(optimiser, device="cpu", kind=dg.SVI, **options):
    """No noise, so the path must be that of one process. Batches vary, down to a single row."""
    guide = dg.AutoDelta(many_sites, pyro.infer.autoguide.init_to_feasible)
    svi = kind(many_sites, guide, OPTIMISERS[optimiser](), dg.Trace_ELBO(), **options)
    x, y = X.to(device) / 2, Y.to(device)
    losses = [svi.step(x[:count], y[:count]) for count in (7, 7, 1, 7, 7)]
    return losses, parameters(), sorted(svi.optim.get_state())


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_optimisers_take_the_steps_of_one_process(ranks, optimiser):
    first, second = ranks(point_estimate, optimiser, shard="rows", compile=True)
    assert_same(first[:2], second[:2])
    *expected, names = point_estimate(optimiser, kind=pyro.infer.SVI)
    assert_same(first[:2], expected, rtol=1e-6, atol=1e-9)
    assert first[2] == names


def test_steps_on_each_device(ranks, device):
    found, _ = ranks(point_estimate, "Adam", str(device), shard="rows", compile=True)
    expected = point_estimate("Adam", kind=pyro.infer.SVI)
    assert_same(found[:2], expected[:2], rtol=1e-6, atol=1e-9)


def native_point_estimate():
    with mock.patch.dict(os.environ):
        del os.environ["CC"]
        return point_estimate("clipped", shard="rows", compile=True)[:2]


def test_native_steps_are_those_of_one_process(ranks):
    first, second = ranks(native_point_estimate)
    assert_same(first, second)
    assert_same(first, point_estimate("clipped", kind=pyro.infer.SVI)[:2], rtol=1e-6, atol=1e-9)


def count_traffic():
    svi = dg.SVI(local, dg.AutoNormal(local), Adam({}), dg.Trace_ELBO(), compile=True, shard="rows")
    svi.step(X, Y)
    with torch.profiler.profile(acc_events=True) as profile:  # Or torch 2.11 warns.
        for _ in range(5):
            svi.step(X, Y)
    return [e.name for e in profile.events() if e.name.startswith("c10d::")], svi.explain()


def test_a_step_is_captured_around_one_all_reduce(ranks):
    for collectives, explanation in ranks(count_traffic):
        assert collectives == ["c10d::allreduce_"] * 5
        assert "Captures: 1." in explanation
        assert f"{8 * (2 * (ROWS + 2) + 4)} bytes" in explanation
        assert "a graph of its own" in explanation


def on_different_paths():
    pyro.set_rng_seed(rank())
    network = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    network.double()
    guide = by_hand(lambda y, rows: pyro.module("net", network)(y[:, None])[:, 0])(local)
    compile = [True, "auto"][rank()]
    svi = dg.SVI(local, guide, Adam({"lr": 0.05}), dg.Trace_ELBO(), compile=compile, shard="rows")
    return [svi.step(X, Y) for _ in range(15)], parameters()


def test_ranks_with_other_seeds_and_paths_stay_identical(ranks):
    assert_same(*ranks(on_different_paths))


def with_bad_row(compile):
    svi = dg.SVI(
        regression,
        dg.AutoNormal(regression),
        Adam({}),
        dg.Trace_ELBO(),
        compile=compile,
        shard="rows",
    )
    svi.step(X, Y)
    before = parameters()
    with pytest.raises(ValueError, match="'y'") as caught:
        svi.step(X, torch.cat([Y[:-1], Y.new_tensor([math.nan])]))
    assert_same(parameters(), before)
    assert math.isfinite(svi.step(X, Y))
    return getattr(caught.value, "__notes__", []), parameters()


@pytest.mark.parametrize("compile", [False, True])
def test_a_bad_row_on_one_rank_stops_the_step_on_both(ranks, compile):
    (notes, first), (_, second) = ranks(with_bad_row, compile)
    assert "Raised on rank 1." in notes
    assert_same(first, second)


def growing(x, y, stage):
    shift = pyro.param("late", lambda: torch.randn(())) if stage else 0.0
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.param("slope", X.new_zeros(())) * x + shift, 1.0), obs=y)


def with_late_parameter():
    svi = dg.SVI(growing, lambda *_: None, SGD({"lr": 0.05}), dg.Trace_ELBO(), shard="rows")
    for step in range(120):
        svi.step(X, Y, step > 3)
    return parameters()


def test_a_parameter_that_appears_later_is_trained_too(ranks):
    first, second = ranks(with_late_parameter)
    assert_same(first, second)
    slope, shift = torch.linalg.lstsq(torch.stack([X, X**0], 1), Y[:, None]).solution[:, 0]
    assert_same(first, {"slope": slope, "late": shift}, rtol=1e-4, atol=1e-4)


def with_halving_hook(**options):
    slope = pyro.param("slope", X.new_zeros(())).unconstrained()
    slope.register_hook(lambda gradient: gradient / 2)
    svi = dg.SVI(growing, lambda *_: None, SGD({"lr": 0.05}), dg.Trace_ELBO(), **options)
    svi.step(X, Y, 0)
    return slope.item()


@pytest.mark.parametrize("compile", [False, True])
def test_a_hook_on_a_parameter_acts_once(ranks, compile):
    expected = 0.05 * (X @ Y).item() / 2
    assert ranks(with_halving_hook, shard="rows", compile=compile) == [pytest.approx(expected)] * 2


def centring(x, y):
    regression(x - x.mean(), y)


def descend(**options):
    guide = dg.AutoDelta(centring, pyro.infer.autoguide.init_to_feasible)
    svi = dg.SVI(centring, guide, SGD({"lr": 0.01}), dg.Trace_ELBO(), **options)
    return [svi.step(X, Y) for _ in range(3)], parameters()


def descend_with_warning():
    with pytest.warns(UserWarning, match="no faster.*site 'y' has another density"):
        return descend(shard="rows", compile=True)


def test_rows_that_depend_on_each_other_are_still_right(ranks):
    first, second = ranks(descend_with_warning)
    assert_same(first, second)
    assert_same(first, descend(compile=False), rtol=1e-6, atol=1e-9)


def looping(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    for i in pyro.plate("rows", len(y)):
        pyro.sample(f"y{i}", dist.Normal(slope * x[i], 1.0), obs=y[i])


def refusal(model, plate="rows", divided=False):
    svi = dg.SVI(model, dg.AutoNormal(model), Adam({}), dg.Trace_ELBO(), shard=plate)
    rows = slice(3 * rank(), 3 * rank() + 3) if divided else slice(None)
    with pytest.raises(ValueError) as caught:
        svi.step(X[rows], Y[rows])
    return str(caught.value)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (looping, {}, "needs a size and a `with` statement"),
        (regression, {"plate": "row"}, "no plate 'row' to shard; its plates are ['rows']"),
        (regression, {"divided": True}, "were given different data"),
    ],
)
def test_what_would_give_a_wrong_answer_is_refused_on_every_rank(ranks, model, options, message):
    assert all(message in text for text in ranks(refusal, model, **options))


def test_one_process_needs_no_group():
    losses = point_estimate("Adam", shard="rows")[0]
    pyro.clear_param_store()
    assert losses == point_estimate("Adam")[0]
    assert not torch.distributed.is_initialized()
