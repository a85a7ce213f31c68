"""In the graph or outside it, an optimiser takes stock Pyro's steps and keeps its state."""

import collections
import copy
import io
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, optim
from pyro.optim.clipped_adam import ClippedAdam

import pyro_devguide as dg
from tests.support import paths
from tests.support.paths import adam, same_path

few_or_many = pytest.mark.parametrize("count", [2, 18])


def sites(count):
    def model():
        for i in range(count):
            pyro.sample(f"z_{i}", dist.Laplace(torch.tensor([4.0, -9.0]) + i, 0.2).to_event(1))
            pyro.factor(f"pull_{i}", -pyro.param(f"point_{i}").square().sum())

    def guide():
        for i in range(count):
            point = pyro.param(f"point_{i}", lambda: torch.ones(2) / 3)
            pyro.sample(f"z_{i}", dist.Delta(point, event_dim=1))

    return model, guide


def run(count, make=adam, meddle=lambda step, svi: None):
    def drive(step, svi):
        meddle(step, svi)
        return svi.step()

    return same_path(lambda: (*sites(count), drive), make, steps=8)


IN_GRAPH = {
    "Adam": lambda: optim.Adam({"lr": 0.1, "betas": [0.5, 0.9], "weight_decay": 0.3}),
    "amsgrad": lambda: optim.Adam({"lr": 0.1, "amsgrad": True, "maximize": True}),
    "AdamW": lambda: optim.AdamW({"lr": 0.1, "weight_decay": 0.3}),
    "ClippedAdam": lambda: optim.ClippedAdam({"lr": 0.1, "lrd": 0.8, "clip_norm": 4.5}),
    "centered": lambda: optim.ClippedAdam({"lr": 0.01, "centered_variance": True}),
    "DCTAdam": lambda: optim.DCTAdam({"lr": 0.1, "lrd": 0.9, "clip_norm": 4.5}),
    "SGD": lambda: optim.SGD({"lr": 0.01, "weight_decay": 0.3}),
    "momentum": lambda: optim.SGD({"lr": 0.01, "momentum": 0.8, "dampening": 0.3}),
    "nesterov": lambda: optim.SGD({"lr": 0.01, "momentum": 0.8, "nesterov": True}),
    "clip_args": lambda: optim.SGD({"lr": 0.1}, {"clip_norm": 2.0, "clip_value": 1.4}),
    "per parameter": lambda: optim.Adam(lambda name: {"lr": 0.2 if name == "point_1" else 0.1}),
}


@few_or_many
@pytest.mark.parametrize("name", IN_GRAPH)
def test_in_the_graph(name, count):
    if name == "centered" and pyro.__version__ == "1.9.1":
        pytest.skip("centered_variance came with Pyro 1.9.2")
    assert "inside the graph" in run(count, IN_GRAPH[name]).explain()


@few_or_many
def test_other_optimisers_get_captured_gradients(count):
    assert "outside the graph" in run(count, lambda: optim.RMSprop({"lr": 0.05})).explain()


SCHEDULERS = {
    "exponential": (optim.ExponentialLR, torch.optim.Adam, {"gamma": 0.5}),
    "cycle": (optim.OneCycleLR, ClippedAdam, {"max_lr": 0.5, "total_steps": 9}),
    "cycled momentum": (optim.OneCycleLR, torch.optim.SGD, {"max_lr": 0.02, "total_steps": 9}),
    "decay too": (optim.StepLR, partial(ClippedAdam, lrd=0.8), {"step_size": 3}),
    "plateau": (optim.ReduceLROnPlateau, torch.optim.AdamW, {"patience": 1}),
}


@few_or_many
@pytest.mark.parametrize("name", SCHEDULERS)
def test_under_a_scheduler(name, count):
    scheduler, kind, options = SCHEDULERS[name]
    settings, saved = {"lr": 0.3, **getattr(kind, "keywords", {})}, []

    def make():
        optimizer = getattr(kind, "func", kind)
        return scheduler({"optimizer": optimizer, "optim_args": settings, **options})

    def meddle(step, svi):
        if step:
            svi.optim.step(*[1.0] * (name == "plateau"))
        if step == 5:
            saved.append(copy.deepcopy(svi.optim.get_state()["point_1"]["optimizer"]["state"]))

    explanation = run(count, make, meddle).explain()
    assert "inside the graph" in explanation and "Captures: 1." in explanation
    torch.testing.assert_close(saved[1], saved[0], rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")  # Pyro 1.9.1's own.
@pytest.mark.parametrize("subsample_aware", [False, True])
def test_dct_adam_on_a_series_in_a_subsampled_plate(subsample_aware):
    def model(rows):
        with pyro.plate("rows", 4, subsample=rows, dim=-1):
            series = pyro.param("series", lambda: torch.ones(4, 7), event_dim=1)
            pyro.factor("cost", -(series.cumsum(-1) - rows[:, None]).square().sum(-1))
        if not subsample_aware:
            pyro.param("series").unconstrained()._pyro_dct_dim = -1

    def scenario():
        return model, lambda rows: None, lambda i, svi: svi.step(torch.tensor([i % 4, (i + 1) % 4]))

    svi = same_path(
        scenario, lambda: optim.DCTAdam({"lr": 0.1, "subsample_aware": subsample_aware})
    )
    assert ("outside" if subsample_aware else "inside") + " the graph" in svi.explain()


@few_or_many
@pytest.mark.parametrize("name", ["Adam", "ClippedAdam", "momentum"])
def test_state_moves_to_stock_pyro_and_back(name, count):
    def hand_over(step, svi):
        if step in (3, 6):
            file = io.BytesIO()
            torch.save(svi.optim.get_state(), file)
            svi.optim = IN_GRAPH[name]()
            svi.optim.set_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        if step == 5:
            infer.SVI(svi.model, svi.guide, svi.optim, infer.Trace_ELBO()).step()

    assert run(count, IN_GRAPH[name], hand_over).compiled


@few_or_many
@pytest.mark.parametrize("name", ["Adam", "ClippedAdam"])
def test_rate_set_through_a_reference_kept_from_earlier(name, count):
    groups = []

    def meddle(step, svi):
        if step == 1:
            groups[:] = [each.param_groups[0] for each in svi.optim.optim_objs.values()]
        for group in groups if step in (3, 5) else ():
            group["lr"] = 0.3 / step
        for group in groups if step == 7 else ():
            group["lr"] *= 3

    assert "Captures: 1." in run(count, IN_GRAPH[name], meddle).explain()


@few_or_many
def test_parameters_changed_from_outside(count):
    def meddle(step, svi):
        if step == 2:
            pyro.param("point_0").unconstrained().data = torch.tensor([5.0, 6.0])
        if step == 4:
            pyro.param("point_1").unconstrained().data.fill_(-2.0)
        if step == 5:
            pyro.param("point_1").unconstrained().requires_grad_(False)
        if step == 6:
            svi.optim.optim_objs.clear()

    assert run(count, meddle=meddle).compiled


@few_or_many
def test_two_loops_can_share_parameters(count):
    def scenario():
        loops = []

        def drive(step, svi):
            if not loops:
                extra = {"compile": True} if isinstance(svi, dg.SVI) else {}
                elbo = svi.loss_and_grads.__self__
                loops[:] = svi, type(svi)(svi.model, svi.guide, adam(), elbo, **extra)
            return loops[step % 2].step()

        return *sites(count), drive

    assert same_path(scenario, steps=8).compiled


def test_a_copy_of_the_optimiser_is_up_to_date():
    copied = copy.deepcopy(run(2).optim)
    assert type(copied.optim_objs) is dict
    steps = [state["step"] for each in copied.optim_objs.values() for state in each.state.values()]
    assert steps == [8, 8]


@pytest.mark.parametrize(
    "edit",
    [
        lambda adam, p: adam.state.clear(),
        lambda adam, p: adam.state.pop(p),
        lambda adam, p: adam.state[p].update(exp_avg=torch.ones(())),
        lambda adam, p: adam.state[p]["step"].sub_(10),
        lambda adam, p: setattr(adam, "state", collections.defaultdict(dict)),
        lambda adam, p: setattr(adam, "param_groups", [{**adam.defaults, "params": [p], "lr": 1}]),
    ],
)
def test_state_edited_through_a_reference_kept_from_earlier(edit):
    def scenario():
        held = []

        def drive(step, svi):
            if step == 3:
                held.extend(svi.optim.optim_objs.items())
            if step == 15:
                edit(held[0][1], held[0][0])
            return svi.step(paths.Y)

        return paths.normal_mean, paths.point_guide, drive

    assert paths.same_path(scenario).compiled


def test_saved_state_loads_as_weights(tmp_path):
    svi = paths.same_path(paths.called_with(paths.normal_mean, lambda step: (paths.Y,)), steps=3)
    torch.save(svi.optim.get_state(), tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt", weights_only=True)["point"]["state"][0]["step"] == 3
