"""Numbers and tensors that are replaced at every step become inputs, or else are noticed."""

import functools
import math
import operator
import types

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_devguide as dg
from pyro_devguide.capture.record.numbers import FollowedNumber, dtype_for
from tests.support.paths import Y, called_with, normal_mean, point_guide, same_path

pytestmark = pytest.mark.usefixtures("no_compiler")


def prior_scale(weight):
    pyro.sample("z", dist.Normal(1.0, weight))


FOLLOWED = {
    "arithmetic": lambda w: normal_mean(Y * (1 - w), (2 * w + 1) ** 2 / 3),
    "its type": lambda w: normal_mean(Y, w if isinstance(w, float) else 1.0),
    "a prior's parameter": prior_scale,
    "a tensor of it": lambda w: normal_mean(Y + torch.tensor([w, 0.0, -w]) + torch.tensor(w)),
    "beside a NumPy scalar": lambda w: normal_mean(Y, np.float64(2) * w),
    "a clamp": lambda w: normal_mean(Y.clamp(max=4 * w)),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_changing_float_is_an_input(name):
    svi = same_path(called_with(FOLLOWED[name], lambda step: ((step + 1) / 16,)), steps=18)
    assert svi.compiled and "Captures: 2" in svi.explain()


def test_a_warm_up_that_ends_is_recaptured_once():
    svi = same_path(called_with(lambda t: normal_mean(Y, min(1.0, t / 10)), lambda t: (t + 1,)))
    assert svi.compiled and "Captures: 3" in svi.explain()


NEEDED_PLAIN = {
    "a key": lambda w: normal_mean(Y + {1.0: 2.0}.get(w, 0.0)),
    "a member": lambda w: normal_mean(Y + (w in {1.0})),
    "math": lambda w: normal_mean(Y, math.exp(-w)),
    "NumPy": lambda w: normal_mean(Y, float(np.exp(-w))),
    "rounded": lambda w: normal_mean(Y + round(w)),
    "text": lambda w: normal_mean(Y + len(f"{w}")),
    "a method": lambda w: normal_mean(Y + w.is_integer()),
}


@pytest.mark.parametrize("name", NEEDED_PLAIN)
def test_a_float_that_python_needs_is_never_stale(name):
    with pytest.warns(dg.CaptureWarning, match="a number among the arguments"):
        same_path(called_with(NEEDED_PLAIN[name], lambda step: ((step + 1) / 16,)), steps=18)


def test_a_size_stays_a_constant_beside_a_weight_that_does_not():
    def model(rows, weight):
        normal_mean(Y[:rows], weight)

    svi = same_path(called_with(model, lambda step: (2 + step % 2, 0.1 + step)))
    assert svi.compiled and svi._router.graphs.captures <= 4


def schedule(step, factor):
    return factor * (step + 1) / 40


@pytest.mark.parametrize(
    ("make", "captures"),
    [
        (lambda step: functools.partial(schedule, 3), 1),
        (lambda step: functools.partial(schedule, step), 2),
        (lambda step: functools.partial(functools.partial(lambda k, a: a * k), a=1.0 + step), 2),
        (lambda step: lambda factor: factor / 4, 1),
        (lambda step: types.MethodType(schedule, 7), 1),
    ],
)
def test_a_function_made_anew_for_each_step(make, captures):
    svi = same_path(called_with(lambda weight: normal_mean(Y, weight(2)), lambda t: (make(t),)))
    assert svi.compiled and f"Captures: {captures}" in svi.explain()


class Slotted:
    __slots__ = ("weight", "y")


@pytest.mark.parametrize("holder", [types.SimpleNamespace, Slotted, torch.nn.Module])
def test_a_weight_and_a_batch_kept_as_attributes(holder):
    def scenario():
        state = holder()

        def drive(step, svi):
            state.weight, state.y = (step + 1) / 10, Y + step if step != 15 else Y[:2]
            loss = svi.step()
            assert type(state.weight) is float and state.y.numel() in (2, 3)
            return loss

        return lambda: normal_mean(state.y + Y[0], state.weight), point_guide, drive

    assert "Captures: 3" in same_path(scenario).explain()


def test_a_loop_variable_that_the_model_closes_over():
    def scenario():
        epoch = 0

        def drive(step, svi):
            nonlocal epoch
            epoch = step
            return svi.step()

        return lambda: normal_mean(Y + epoch // 3 % 2, 1 + epoch / 7), point_guide, drive

    assert "Captures: 2" in same_path(scenario).explain()


def test_a_learned_number_that_passes_through_python():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z, 1.0 + abs(z.item())), obs=torch.tensor(6.0))

    assert "Captures: 1." in same_path(called_with(model, lambda step: ())).explain()


def test_a_model_that_logs_a_number_is_never_handed_a_stand_in():
    log = []

    def model():
        log.append(pyro.sample("z", dist.Normal(3.0, 1.0)).item())

    with pytest.warns(dg.CaptureWarning, match="changes log"):
        same_path(called_with(model, lambda step: ()), steps=6)
    assert [type(each) for each in log] == [float] * 12


NUMBERS = st.one_of(st.integers(-50, 50), st.integers(-400, 400).map(lambda n: n / 8))
BINARY = "add sub mul truediv floordiv mod lt le eq ne gt ge"


@settings(max_examples=150)
@given(NUMBERS, NUMBERS.filter(bool), st.sampled_from(BINARY.split()), st.integers(1, 3))
def test_the_tensor_of_a_followed_number_keeps_up_with_it(first, second, name, which):
    def followed(number):
        return FollowedNumber(number, torch.tensor(number, dtype=dtype_for(number, Y.device)))

    op, expected = getattr(operator, name), getattr(operator, name)(first, second)
    found = op(followed(first) if which & 1 else first, followed(second) if which & 2 else second)
    assert isinstance(found, type(expected))
    assert (found if type(found) is bool else found.tensor.item()) == pytest.approx(expected)
