"""What native steps do besides giving the right numbers."""

import os
import signal
import threading

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from benchmarks import workloads
from pyro_devguide.capture.runtime.workspace import Workspace
from pyro_devguide.svi import BlockSVI
from tests.support.paths import adam


def native(model, *args, kind=dg.SVI):
    pyro.clear_param_store()
    svi = kind(model, dg.AutoNormal(model), adam(), dg.Trace_ELBO(), compile=True)
    svi.step(*args)
    assert "native code" in svi.explain()
    return svi, svi._router.current.step.backend


@pytest.mark.parametrize(
    "workload", [workloads.eight_schools, workloads.logistic, workloads.counts, workloads.mixture]
)
def test_common_models_need_no_call_to_aten(workload):
    model, args = workload()
    assert native(model, *args)[1].executable.aten_calls == []


def test_a_rare_operator_leaves_the_rest_native():
    def model(y):
        z = pyro.sample("z", dist.Normal(torch.zeros(4), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(z.sort().values, 1.0).to_event(1), obs=y)

    assert native(model, torch.arange(4.0))[1].executable.aten_calls == [
        torch.ops.aten.sort.default
    ]


@pytest.mark.parametrize(
    "workload",
    [workloads.smoothing, pytest.param(workloads.recurrent, marks=pytest.mark.slow), workloads.gru],
)
def test_the_source_does_not_grow_with_a_recurrence(workload):
    lengths = (20, 60) if workload is workloads.gru else (200, 600)
    short, long = (
        native(model, *args)[1].executable.source for model, args in map(workload, lengths)
    )
    assert len(long) < 1.3 * len(short)


def test_names_and_data_never_reach_the_source():
    def model(name, y):
        z = pyro.sample(name, dist.Normal(0.0, y.item() + 17))
        pyro.sample(f"{name}!", dist.Normal(z, 1.0), obs=y)

    plain = native(model, "z", torch.tensor(3.25))[1].executable.source
    assert native(model, '*/ }{ "@$\n#error', torch.tensor(-7.5))[1].executable.source == plain


def test_memory_is_reused_between_large_values():
    def model(y):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        x = y
        for _ in range(12):
            x = (x - x.mean()).flip(0) / 2
        pyro.sample("y", dist.Normal(z, 1.0).expand([len(y)]).to_event(1), obs=x)

    y = torch.randn(50_000)
    assert native(model, y)[1]._arena.nbytes < 4 * y.nbytes


def grouped(group, y):
    levels = pyro.sample("levels", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("visits", dist.Poisson(levels[group].exp()), obs=y)


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ((3, 1.0), IndexError, "index 3 is out of bounds"),
        ((-(2**40), 1.0), IndexError, "out of bounds"),
        ((0, torch.nan), ValueError, "visits"),
        ((0, -1.0), ValueError, "visits"),
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_bad_row_is_an_ordinary_error_and_changes_nothing(row, error, message, in_place):
    good = torch.tensor([0, 1, 2, 2]), torch.tensor([1.0, 0.0, 4.0, 2.0])
    svi, _ = native(grouped, *good)
    for _ in range(150):
        svi.step(*good)
    before = {name: value.detach().clone() for name, value in pyro.get_param_store().items()}
    bad = good if in_place else [each.clone() for each in good]
    bad[0][1], bad[1][1] = row
    with pytest.raises(error, match=message):
        svi.step(*bad)
    assert all(torch.equal(pyro.param(name), value) for name, value in before.items())
    assert {int(each["state"][0]["step"]) for each in svi.optim.get_state().values()} == {151}


def test_a_block_is_one_call_to_c_and_draws_what_a_replay_does(monkeypatch):
    def block():
        pyro.set_rng_seed(0)
        model, args = workloads.network(rows=200, batch=8)
        pyro.clear_param_store()
        svi = BlockSVI(model, dg.AutoNormal(model), adam(), dg.Trace_ELBO())
        svi.steps(1, args, {})
        calls.clear()
        return svi.steps(8, args, {}), svi.backend

    calls, single = [], Workspace.__call__
    monkeypatch.setattr(Workspace, "__call__", lambda *args: calls.append(1) or single(*args))
    compiled, name = block()
    assert name == "native" and not calls
    monkeypatch.setenv("CC", "no-such-compiler")
    replayed, name = block()
    assert name == "replay"
    torch.testing.assert_close(compiled, replayed, rtol=1e-3, atol=0)


def test_ctrl_c_ends_a_block_between_two_steps():
    model, args = workloads.logistic(rows=10_000)
    svi, _ = native(model, *args, kind=BlockSVI)
    svi._router.current.next_audit = torch.inf
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        svi.steps(3_000_000, args, {})
    (taken,) = {int(each["state"][0]["step"]) for each in svi.optim.get_state().values()}
    assert 1 < taken < 3_000_000
