"""After any ordinary change, the very next step equals stock Pyro's."""

import copy
import dataclasses
import functools
import math
import os
import random
import types
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyro_devguide as dg
from pyro_devguide.svi import captured
from tests.support.paths import (
    Y,
    adam,
    called_with,
    changed_once,
    normal_mean,
    point_guide,
    runs_model,
    same_path,
)


@pytest.fixture(autouse=True, params=["snapshots", pytest.param("guards", marks=pytest.mark.slow)])
def checked_by(request, monkeypatch):
    """Native steps with a snapshot in front of the guards from the start, or replayed ones."""
    if request.param == "guards":
        request.getfixturevalue("no_compiler")
    monkeypatch.setattr(captured, "_FIRST_SNAPSHOT", 0)


WEIGHT = 1.0


@dataclasses.dataclass
class Batch:
    y: torch.Tensor
    weight: float


ARGUMENTS = {
    "new batch": (normal_mean, lambda step: (Y + step,), 1),
    "shorter last batch": (normal_mean, lambda step: (Y[:2] if step % 5 == 4 else Y,), 2),
    "strided batch": (normal_mean, lambda step: (torch.arange(99.0)[step : step + 9 : 3],), 1),
    "annealed float": (normal_mean, lambda step: (Y, (step + 1) / 40), 2),
    "annealed NumPy float": (normal_mean, lambda step: (Y, np.float64(step + 1) / 40), 2),
    "dict": (lambda b: normal_mean(**b), lambda step: ({"y": Y + step, "weight": 1.0 + step},), 2),
    "dataclass": (lambda b: normal_mean(b.y, b.weight), lambda t: (Batch(Y + t, 1.0 + t),), 2),
    "many tensors": (lambda *y: normal_mean(torch.cat(y)), lambda t: (Y + t).repeat(7).split(1), 1),
    "aliasing": (lambda a, b: normal_mean(a + 2 * b), lambda t: (Y, Y if t < 9 else Y + 1), 2),
    "also a global": (lambda y: normal_mean(y + 2 * Y), lambda t: (Y + t if t else Y,), 1),
    "flag": (lambda on: normal_mean(Y, 2.0 if on else 1.0), lambda step: (step % 2 == 0,), 2),
}  # fmt: skip


@pytest.mark.parametrize("name", ARGUMENTS)
def test_changing_arguments_stay_captured(name):
    model, arguments, captures = ARGUMENTS[name]
    svi = same_path(called_with(model, arguments))
    assert svi.compiled and f"Captures: {captures}" in svi.explain()
    assert sum(runs_model(lambda: svi.step(*arguments(5))) for _ in range(5)) <= 1  # An audit.


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.add_(1),
        lambda y: y.t_(),
        lambda y: y.resize_(1, 2),
        lambda y: y.set_(y + 1),
        lambda y: y.share_memory_().add_(1),
        lambda y: setattr(y, "data", y.double()),
        lambda y: setattr(y, "data", y + 1),
    ],
)
@pytest.mark.parametrize("is_argument", [True, False])
def test_the_same_tensor_changed_in_place(change, is_argument):
    def scenario():
        y = torch.tensor([[1.0, 2.0], [4.0, 8.0]])

        def drive(step, svi):
            if step == 15:
                change(y)
            return svi.step(y) if is_argument else svi.step()

        model = (lambda y: normal_mean(y[0])) if is_argument else (lambda: normal_mean(y[0]))
        return model, point_guide, drive

    assert same_path(scenario).compiled


def test_a_steady_step_asks_python_no_questions(monkeypatch, request):
    svi = dg.SVI(normal_mean, point_guide, adam(), dg.SurrogateELBO(), compile=True)
    for _ in range(20):
        svi.step(Y)
    asked, mismatch = [], captured.Captured.mismatch
    monkeypatch.setattr(captured.Captured, "mismatch", lambda *a: asked.append(1) or mismatch(*a))
    svi.step(Y)
    assert bool(asked) == (request.node.callspec.params["checked_by"] == "guards")


def attribute():
    class Model:
        weight = 1.0

        def __call__(self):
            normal_mean(Y, self.scale)

        @property
        def scale(self):
            return self.weight

    model = Model()
    return model, lambda: setattr(model, "weight", 9.0)


def slot():
    class Settings:
        __slots__ = ("weight",)

    settings = Settings()
    settings.weight = 1.0
    return lambda: normal_mean(Y, settings.weight), lambda: setattr(settings, "weight", 9.0)


def module_global():
    globals()["WEIGHT"] = 1.0
    return lambda: normal_mean(Y, WEIGHT), lambda: globals().update(WEIGHT=9.0)


def closure():
    y = Y

    def rebind():
        nonlocal y
        y = Y + 5

    return lambda: normal_mean(y), rebind


def config_entry():
    config = types.SimpleNamespace(loss={"weights": [1.0]})
    model = poutine.scale(lambda: normal_mean(Y, config.loss["weights"][0]), 2.0)
    return model, lambda: config.loss["weights"].insert(0, 9.0)


def attribute_by_name():
    config = types.SimpleNamespace(late=1.0)
    name = "late"
    return lambda: normal_mean(Y, getattr(config, name)), lambda: vars(config).update({name: 9.0})


def attribute_added_later():
    config = types.SimpleNamespace()
    return lambda: normal_mean(Y, getattr(config, "late", 1.0)), lambda: vars(config).update(late=9)


def reloaded_code():
    def model():
        normal_mean(Y)

    return model, lambda: setattr(model, "__code__", (lambda: normal_mean(Y, 9.0)).__code__)


def partial_keyword():
    model = functools.partial(normal_mean, Y, weight=1.0)
    return model, lambda: model.keywords.update(weight=9.0)


def tensor_in_place():
    y = Y.clone()
    return lambda: normal_mean(2 * y), lambda: y.data.mul_(3)


def tensor_data():
    y = Y.clone()
    return lambda: normal_mean(y), lambda: setattr(y, "data", torch.ones(5))


def array_in_place():
    y = np.ones(3, dtype=np.float32)
    return lambda: normal_mean(torch.tensor(y)), lambda: y.fill(7)


def table_in_place():
    table = pd.DataFrame({"y": [1.0, 2.0]})
    return (
        lambda: normal_mean(torch.tensor(table["y"].tolist())),
        lambda: table.replace(2.0, 7.0, inplace=True),
    )


def value_read_into_python():
    y = Y.clone()
    return lambda: normal_mean(y, y.max().item()), lambda: y.mul_(3)


def eval_mode():
    net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1, affine=False))
    net[0].bias.requires_grad_(False)
    return lambda: normal_mean(net(Y[:, None])[:, 0] + 2), net.eval


def forward_hook():
    net = torch.nn.Identity()
    return lambda: normal_mean(net(Y)), lambda: net.register_forward_hook(lambda m, x, y: 3 * y)


def frozen_parameter():
    def model():
        normal_mean(Y + pyro.param("shift", lambda: torch.tensor(0.0)))

    return model, lambda: pyro.param("shift").unconstrained().requires_grad_(False)


def restored_store():
    store = pyro.get_param_store()

    def restore():
        state = copy.deepcopy(store.get_state())
        state["params"]["point"].data.fill_(-3.0)
        store.set_state(state)

    return lambda: normal_mean(Y), restore


def cleared_store():
    return lambda: normal_mean(Y), pyro.clear_param_store


@pytest.mark.parametrize(
    "make",
    [
        *(attribute, slot, module_global, closure, config_entry, attribute_by_name),
        *(partial_keyword, tensor_in_place, tensor_data, array_in_place, table_in_place),
        *(value_read_into_python, eval_mode, forward_hook, frozen_parameter),
        *(restored_store, cleared_store, attribute_added_later, reloaded_code),
    ],
)
def test_one_change_is_followed(make):
    svi = same_path(changed_once(make))
    assert svi.compiled


def test_a_training_loops_own_counters_cause_no_recapture():
    class Trainer(torch.nn.Module):
        def model(self):
            normal_mean(Y)

        def drive(self, step, svi):
            self.last_step = step
            return svi.step()

    def scenario():
        trainer = Trainer()
        trainer.last_step = -1
        return trainer.model, point_guide, trainer.drive

    assert "Captures: 1." in same_path(scenario).explain()


def test_outer_handler_sees_the_sites():
    def drive(step, svi):
        if step != 13:
            return svi.step(Y)
        with poutine.scale(scale=3.0):
            return svi.step(Y)

    with pytest.warns(dg.CaptureWarning, match="ScaleMessenger"):
        assert same_path(lambda: (normal_mean, point_guide, drive)).compiled


def test_recaptures_are_bounded():
    def scenario():
        config = {}

        def drive(step, svi):
            config["weight"] = str(1 + step)
            return svi.step()

        return lambda: normal_mean(Y, float(config["weight"])), point_guide, drive

    with pytest.warns(dg.CaptureWarning, match=r"config\['weight'\]") as caught:
        assert not same_path(scenario).compiled
    assert len(caught) == 1


def test_changes_far_apart_never_exhaust_the_recaptures():
    config = {}
    svi = dg.SVI(lambda: normal_mean(Y, float(config["w"])), point_guide, adam(), dg.Trace_ELBO())
    for step in range(12 * 220):
        config["w"] = str(1 + step // 220)
        svi.step()
    assert svi.compiled and pyro.param("point").item() == pytest.approx(7 / 15, abs=1e-3)


def test_operator_that_raises_before_validation_gives_the_eager_error():
    def guide(rate):
        pyro.sample("visits", dist.Poisson(rate * pyro.param("factor", torch.tensor(1.0))))

    def model(rate):
        pyro.sample("visits", dist.Poisson(1.0))

    svi = dg.SVI(model, guide, pyro.optim.SGD({"lr": 0.0}), dg.Trace_ELBO(), compile=True)
    for _ in range(3):
        svi.step(torch.tensor(1.0))
    with pytest.raises(ValueError, match="rate"):
        svi.step(torch.tensor(-1.0))


def test_a_failed_capture_applies_no_bad_gradient():
    def model():
        z = pyro.sample("z", dist.Normal(random.random(), 1.0))
        pyro.factor("kink", z.sqrt())

    svi = dg.SVI(model, point_guide, adam(), dg.Trace_ELBO(), compile=True)
    with pytest.warns(dg.CaptureWarning), pytest.raises(FloatingPointError, match="kink"):
        svi.step()
    assert pyro.param("point") == 0


def test_a_change_in_the_environment_is_followed(monkeypatch):
    def make():
        monkeypatch.setenv("WEIGHT", "1")
        change = partial(monkeypatch.setenv, "WEIGHT", "5")
        return lambda: normal_mean(Y, float(os.getenv("WEIGHT"))), change

    assert same_path(changed_once(make)).compiled


def test_gradients_that_the_user_leaves_before_a_step_count_as_in_pyro():
    def drive(step, svi):
        if step == 9 or step > 14:
            (5 * pyro.param("point").square()).backward()
        return svi.step(Y)

    assert same_path(lambda: (normal_mean, point_guide, drive), steps=30).compiled


def test_audit_finds_what_guards_cannot_see(monkeypatch):
    def model():
        normal_mean(Y, os.weight)

    monkeypatch.setattr(os, "weight", 1.0, raising=False)
    svi = dg.SVI(model, point_guide, adam(), dg.SurrogateELBO(), compile=True)
    for _ in range(3):
        svi.step()
    monkeypatch.setattr(os, "weight", 5.0)
    with pytest.warns(dg.CaptureWarning, match="guards cannot see"):
        for _ in range(10):
            svi.step()
    assert svi.evaluate_loss() == pytest.approx(svi.step())


@pytest.mark.parametrize("bad", [2.5, -1.0, math.nan])
def test_bad_batch_names_its_site_and_changes_nothing(bad):
    def model(counts):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("visits", dist.Poisson(z.exp()).expand([3]).to_event(1), obs=counts)

    svi = dg.SVI(model, point_guide, adam(), dg.SurrogateELBO(), compile=True)
    for _ in range(5):
        svi.step(Y)
    before = copy.deepcopy((pyro.param("point").detach(), svi.optim.get_state()["point"]["state"]))
    with pytest.raises(ValueError, match="visits"):
        svi.step(torch.tensor([1.0, bad, 4.0]))
    after = pyro.param("point").detach(), svi.optim.get_state()["point"]["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert not runs_model(lambda: svi.step(Y))
