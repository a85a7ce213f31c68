"""Our vector functions beside exact arithmetic. The bounds are those that the manual states."""

import math

import mpmath
import numpy as np
import pytest
import torch

from tests.support.native import compiled

# Each has its exact form, its bound in ulps, and the size below which ulps stop shrinking.
FUNCTIONS = {
    torch.exp: (mpmath.exp, 1.5, 0),
    torch.expm1: (mpmath.expm1, 2.5, 0),
    torch.log: (mpmath.log, 1.5, 0),
    torch.log1p: (mpmath.log1p, 2, 0),
    torch.sin: (mpmath.sin, 3, 0),
    torch.cos: (mpmath.cos, 3, 0),
    torch.lgamma: (mpmath.loggamma, 6, 8),
    torch.digamma: (mpmath.digamma, 6, 2),
}
DTYPES = [torch.float32, torch.float64]


def arguments(function, dtype, count):
    limits, share = torch.finfo(dtype), torch.rand(count, dtype=torch.float64)
    if function in (torch.exp, torch.expm1):
        wide = math.log(limits.max) * (2.1 * share - 1.1)
    elif function in (torch.sin, torch.cos):
        wide = 5000 * (2 * share - 1)
    else:
        wide = (math.log(limits.max) * (1.95 * share - 1.05)).exp()
    near = 12 * share**3
    if function not in (torch.log, torch.lgamma, torch.digamma):
        near = torch.cat([near, -(share**5)])
    x = torch.cat([wide, near]).to(dtype)
    return x[(x != 0) & (x != -1) & (function(x).isfinite())]


def worst_errors(dtype, count):
    torch.manual_seed(0)
    points = [arguments(function, dtype, count) for function in FUNCTIONS]
    native = compiled(lambda *xs: [f(x) for f, x in zip(FUNCTIONS, xs, strict=True)], *points)
    results = zip(FUNCTIONS.items(), points, native(points), strict=True)
    with mpmath.workprec(100):
        for (function, (exact, _, least)), xs, ys in results:
            ulps = np.spacing(ys.abs().clamp(min=least).numpy()).tolist()
            rows = zip(xs.tolist(), ys.tolist(), ulps, strict=True)
            yield function, max(abs(exact(x).real - y) / ulp for x, y, ulp in rows)


@pytest.mark.parametrize("count", [300, pytest.param(30_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_errors_in_ulps(dtype, count):
    assert not {f: float(e) for f, e in worst_errors(dtype, count) if e > FUNCTIONS[f][1]}


@pytest.mark.parametrize("dtype", DTYPES)
def test_odd_numbers_give_what_torch_does_and_leave_their_neighbours_alone(dtype):
    limits = torch.finfo(dtype)
    odd = [math.inf, 0.0, 1.0, 2.0, limits.tiny, limits.tiny / 64, limits.max / 1e4, 1e4, 2.5]
    odd = torch.tensor([math.nan, *odd, *(-each for each in odd)], dtype=dtype)
    x = torch.full((len(odd), 11), 0.75, dtype=dtype)
    x[:, 3] = odd
    found = compiled(lambda x: [function(x) for function in FUNCTIONS], x)([x])
    for function, actual in zip(FUNCTIONS, found, strict=True):
        torch.testing.assert_close(actual, function(x), equal_nan=True, msg=function.__name__)
