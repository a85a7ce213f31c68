"""State outside Python's attributes is followed, or else said to be out of sight."""

import collections
import contextvars
import copy
import ctypes
import datetime
import functools
import hashlib
import itertools
import queue
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro
import pytest
import scipy.interpolate
import torch

import pyro_devguide as dg
from pyro_devguide.capture.guards import contents
from pyro_devguide.capture.guards.traced import TracedState
from tests.support.paths import (
    Y,
    adam,
    called_with,
    changed_once,
    normal_mean,
    point_guide,
    same_path,
)

pytestmark = pytest.mark.usefixtures("no_compiler")


def relabelled_columns():
    table = pd.DataFrame({"a": [0.0], "b": [2.0]})
    return lambda: table["a"].iloc[0], lambda: setattr(table, "columns", ["b", "a"])


def relabelled_rows():
    column = pd.Series([0.0, 2.0], ["a", "b"])
    return lambda: column["a"], lambda: setattr(column, "index", ["b", "a"])


def moved_to_end():
    values = collections.OrderedDict(a=0.0, b=2.0)
    return lambda: next(iter(values.values())), lambda: values.move_to_end("a")


def reinserted_in_a_long_dict():
    values = {key: float(key) for key in range(100)}
    return lambda: next(iter(values.values())), lambda: values.update({0: values.pop(0)})


def cleared_cache(maxsize=8):
    file = iter([0.0, 2.0])
    load = functools.lru_cache(maxsize)(lambda key: torch.tensor(globals()["".join(key)]))
    globals()["on_disk"] = next(file)
    load("on_disk")

    def change():
        globals()["on_disk"] = next(file)
        load.cache_clear()
        load("on_disk")

    return lambda: load("on_disk"), change


def edited_in_a_cache():
    settings = functools.cache(lambda: {"shift": 0.0})
    settings()
    return lambda: settings()["shift"], lambda: settings().update(shift=2.0)


def behind_a_view():
    values = {"shift": 0.0}
    view = types.MappingProxyType(values)
    return lambda: view["shift"], lambda: values.update(shift=2.0)


def context_variable():
    shift = contextvars.ContextVar("shift", default=0.0)
    return shift.get, lambda: shift.set(2.0)


def thread_local():
    local = threading.local()
    local.shift = 0.0
    return lambda: local.shift, lambda: setattr(local, "shift", 2.0)


def c_number():
    shift = ctypes.c_double(0.0)
    return lambda: shift.value, lambda: setattr(shift, "value", 2.0)


def masked():
    values = np.ma.array([1.0, 3.0], mask=[False, False])
    return values.mean, lambda: values.__setitem__(0, np.ma.masked)


def reinterpreted():
    values = np.ones(2, dtype="f4")
    return lambda: values[0] % 7, lambda: setattr(values, "dtype", "i4")


def row_of_a_large_array():
    rows = np.zeros((5000, 20))
    return lambda: rows[7].sum() + 1 / len(rows), lambda: rows[7].fill(0.1)


def all_of_a_large_array():
    rows = np.zeros((500, 20))
    return lambda: rows.sum() + rows[0, 0], lambda: rows[7].fill(0.1)


def large_array_by_two_routes():
    rows = np.zeros((500, 20))
    held = (rows,)
    return lambda: rows[0, 0] + held[0][7, 0], lambda: rows[7].fill(2.0)


def cell_of_a_large_table():
    table = pd.DataFrame(np.zeros((5000, 2)), columns=["a", "b"])
    return lambda: table.iloc[7, 1] + table.a[0], lambda: table.iloc.__setitem__((7, 1), 2.0)


@pytest.mark.filterwarnings("ignore:Setting the dtype:DeprecationWarning")
@pytest.mark.parametrize(
    "case",
    [
        *(relabelled_columns, relabelled_rows, moved_to_end, reinserted_in_a_long_dict),
        *(cleared_cache, edited_in_a_cache, behind_a_view, context_variable, thread_local),
        *(c_number, masked, reinterpreted, row_of_a_large_array, all_of_a_large_array),
        *(large_array_by_two_routes, cell_of_a_large_table),
    ],
)
def test_the_next_step_sees_a_change(case):
    def make():
        read, change = case()
        return lambda: normal_mean(Y + read()), change

    assert same_path(changed_once(make), steps=15).compiled


@pytest.mark.parametrize("state", [queue.SimpleQueue(), hashlib.md5()])
def test_state_that_guards_cannot_read_is_not_taken_for_unchanged(state):
    svi = dg.SVI(
        lambda: state and normal_mean(Y), point_guide, adam(), dg.Trace_ELBO(), compile=True
    )
    with pytest.warns(dg.CaptureWarning, match="cannot see into state"):
        svi.step()


def test_values_and_functions_hide_no_state():
    items = datetime.date.today(), re.compile("a"), np.float32(1), np.exp, np.sum, range(3), Y.dtype
    assert not any(contents.hides_state(type(item)) for item in items)


@pytest.mark.parametrize("as_argument", [False, True])
def test_only_the_parts_of_a_large_array_that_are_read_are_checked(as_argument, monkeypatch):
    rows, checked = np.zeros((100_000, 20), "f4"), []

    def closing_over():
        normal_mean(Y + float(rows[3, 4]) / rows.shape[0])

    def taking(rows):
        normal_mean(Y + float(rows[3, 4]) / len(rows))

    model, args = (taking, [rows]) if as_argument else (closing_over, [])
    svi = dg.SVI(model, point_guide, adam(), dg.Trace_ELBO())
    for _ in range(45):
        svi.step(*args)
    monkeypatch.setattr(contents, "zlib", types.SimpleNamespace(crc32=checked.append))
    rows[5] = 1
    svi.step(*args)
    assert "Captures: 1." in svi.explain() and not checked


def test_an_array_that_costs_more_to_check_than_a_step_is_named():
    rows = np.zeros(1_000_000, "f4")
    svi = dg.SVI(
        lambda: normal_mean(torch.from_numpy(rows)[:3]), point_guide, adam(), dg.Trace_ELBO()
    )
    with pytest.warns(dg.CaptureWarning, match="checking rows.*make it a tensor"):
        for _ in range(32):
            svi.step()


def seeded():
    torch.manual_seed(0)
    normal_mean(Y + torch.randn(()))


def rewound():
    with torch.random.fork_rng(devices=[]):
        first = torch.randn(())
    normal_mean(Y + first - torch.randn(()))


@pytest.mark.parametrize("model", [seeded, rewound])
def test_a_model_that_moves_the_generator_runs_eagerly(model):
    with pytest.warns(dg.CaptureWarning, match="seeds or rewinds"):
        same_path(lambda: (model, point_guide, lambda step, svi: svi.step()))


class Settings:
    shift = 0.0

    def __init__(self):
        self.width = 0.0
        self.files = (number for number in range(9))

    def unused(self):
        return next(ENDLESS)


class Helper:
    def __init__(self):
        self.shift = HELPER_SETTINGS.width


ENDLESS, HELPER_SETTINGS = itertools.repeat(1), Settings()


def on_a_tensor():
    tensor = torch.zeros(())
    tensor.shift = 0.0
    return lambda: tensor.shift, lambda: setattr(tensor, "shift", 2.0)


def added_to_a_tensor():
    tensor = torch.zeros(())
    return lambda: getattr(tensor, "shift", 0.0), lambda: setattr(tensor, "shift", 2.0)


def in_a_tables_attrs():
    table = pd.DataFrame({"a": [1.0]})
    table.attrs["shift"] = 0.0
    return lambda: table.attrs["shift"], lambda: table.attrs.update(shift=2.0)


def by_format(kind=Settings):
    settings, template = kind(), "{0.width}"
    settings.width = 0.0
    return lambda: float(template.format(settings)), lambda: setattr(settings, "width", 2.0)


def by_format_from_a_namespace():
    return by_format(types.SimpleNamespace)


def by_a_computed_name():
    module = types.ModuleType("toolbox")
    module.width, module.files = 0.0, ENDLESS
    return lambda: getattr(module, "wid" + "th"[:2]), lambda: setattr(module, "width", 2.0)


def added_to_a_class():
    settings = type("Late", (), {})()
    return lambda: getattr(settings, "shift", 0.0), lambda: setattr(type(settings), "shift", 2.0)


def through_a_copy():
    settings = Helper()
    return lambda: copy.copy(settings).shift, lambda: setattr(settings, "shift", 2.0)


def in_a_constructor():
    HELPER_SETTINGS.width = 0.0
    return lambda: Helper().shift, lambda: setattr(HELPER_SETTINGS, "width", 2.0)


def in_another_thread():
    settings = Settings()

    def read():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    def work():
        return settings.width

    return read, lambda: setattr(settings, "width", 2.0)


def in_a_librarys_object():
    spline = scipy.interpolate.interp1d([0.0, 1.0], [0.0, 0.0])
    return lambda: float(spline(0.5)), lambda: spline.y.fill(2.0)


def past_the_hooks():
    settings = Settings()
    return lambda: object.__getattribute__(settings, "width"), lambda: setattr(
        settings, "width", 2.0
    )


def of_another_class():
    settings, other = Settings(), type("Other", (Settings,), {"shift": 2.0})
    return lambda: settings.shift, lambda: setattr(settings, "__class__", other)


def a_librarys_method_replaced():
    layer = torch.nn.Identity()
    return lambda: layer(0.0), lambda: setattr(layer, "forward", lambda x: 2.0)


def in_a_trace():
    trace = pyro.poutine.Trace()
    trace.add_node("shift", value=0.0)
    return lambda: trace.nodes["shift"]["value"], lambda: trace.nodes["shift"].update(value=2.0)


@pytest.mark.parametrize(
    "case",
    [
        *(on_a_tensor, added_to_a_tensor, in_a_tables_attrs, by_format, by_format_from_a_namespace),
        *(by_a_computed_name, added_to_a_class, through_a_copy, in_a_constructor),
        *(in_another_thread, in_a_librarys_object, in_a_trace, past_the_hooks),
        *(of_another_class, a_librarys_method_replaced),
    ],
)
def test_what_a_run_read_is_followed_however_it_was_read(case):
    test_the_next_step_sees_a_change(case)


def test_an_attribute_of_an_argument_is_followed():
    def arguments(step):
        y = Y.clone()
        y.shift = float(step // 5)
        return [y]

    scenario = called_with(lambda y: normal_mean(y + getattr(y, "shift", 9.0)), arguments)
    assert same_path(scenario).compiled


def test_what_a_run_does_not_read_is_not_guarded_and_classes_are_left_as_they_were():
    settings, members = Settings(), dict(vars(Settings))
    settings.crowd = [Settings() for _ in range(1000)]

    def model():
        normal_mean(Y + getattr(settings, "width") if Y.dim() else settings.unused())  # noqa: B009

    state = TracedState()
    with state.tracing({"model": model}):
        model()
    assert state.hidden_state() is None and len(state.watched) < 50
    assert vars(Settings) == members and sys.gettrace() is None


def test_guards_give_up_on_more_objects_than_the_steps_have_paid_for():
    rows = [[float(i)] for i in range(30_000)]
    svi = dg.SVI(lambda: normal_mean(Y + rows[3][0]), point_guide, adam(), dg.Trace_ELBO())
    with pytest.warns(dg.CaptureWarning, match="with rows, would cost more"):
        for _ in range(32):
            svi.step()
