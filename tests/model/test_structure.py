"""Axes are one if they meet position by position, however that is written, and not by size."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_devguide.model.probes import init_to_origin
from pyro_devguide.model.structure_tracing import structure_of

N = 4  # Every size in these models, so that sizes tell nothing.
X, SQUARE, INDEX = torch.randn(N), torch.randn(N, N), torch.tensor([2, 0, 3, 1])


def structure(model, *args):
    return structure_of(model, (args, {}), init_to_origin)


def written_in_place(z):
    path = torch.zeros(N)
    for t in range(N):
        path[t] = z[t] + (path[t - 1] if t else 0)
    return path


def recurrence(z):
    path = [z[0]]
    for t in range(1, N):
        path.append(0.5 * path[-1] + z[t])
    return torch.stack(path)


WAYS = {
    "sum": (True, lambda z, x, square, index: z + x),
    "cumsum": (True, lambda z, *_: z.cumsum(-1)),
    "lag": (True, lambda z, *_: torch.cat([torch.zeros(1), z[:-1]])),
    "cholesky": (True, lambda z, x, *_: torch.linalg.cholesky(kernel(x)) @ z),
    "column": (True, lambda z, x, square, _: (z[:, None] * square).sum(1)),
    "range": (True, lambda z, *_: z[torch.arange(N)]),
    "reshape": (True, lambda z, *_: z.reshape(2, 2).exp().flatten()),
    "recurrence": (True, lambda z, *_: recurrence(z)),
    "in place": (True, lambda z, *_: written_in_place(z)),
    "index": (False, lambda z, x, square, index: z[index]),
    "gather": (False, lambda z, x, square, index: z.gather(0, index)),
    "product": (False, lambda z, x, square, _: square @ z),
    "einsum": (False, lambda z, x, square, _: torch.einsum("ij,j->i", square, z)),
    "linear": (False, lambda z, x, square, _: torch.nn.functional.linear(square, z[None])[:, 0]),
    "row sums": (False, lambda z, x, square, _: (z * square).sum(-1)),
    "mean": (False, lambda z, x, *_: z.mean() + x),
    "look-ups": (False, lambda z, x, square, index: torch.stack([z[i] for i in index])),
}


def kernel(x):
    return (-((x[:, None] - x) ** 2)).exp() + torch.eye(N)


@pytest.mark.parametrize("way", WAYS)
def test_a_latent_site_lines_up_with_the_rows_or_does_not(way):
    lines_up, mean = WAYS[way]

    def model(x, square, index, y):
        with pyro.plate("entries", N):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", N):
            pyro.sample("y", dist.Normal(mean(z, x, square, index), 1.0), obs=y)

    found = structure(model, X, SQUARE, INDEX, X)
    assert (found.sites["z"].dims == found.sites["y"].dims) == lines_up
    assert found.arguments["y"].dims == found.sites["y"].dims == (found.plates["rows"],)
    assert "z" in found.sites["y"].parents and found.responses(["y"]) == {"y"}


@pytest.mark.parametrize("indexed", [False, True])
def test_loops_are_axes(indexed):
    def model(index, y):
        z = [pyro.sample(f"z_{i}", dist.Normal(0.0, 1.0)) for i in range(N)]
        for i in pyro.plate("rows", N):
            pyro.sample(f"y_{i}", dist.Normal(z[index[i] if indexed else i], 1.0), obs=y[i])

    found = structure(model, INDEX, X)
    assert (found.sites["z_0"].loops == found.sites["y_0"].loops) != indexed
    assert found.sites["y_0"].loops == found.arguments["y"].dims == (found.plates["rows"],)


def test_columns_of_one_table_and_arrays_outside_torch_run_along_the_rows():
    def model(x, other, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(slope * x + torch.tensor(other), 1.0).to_event(1), obs=y)

    found = structure(model, SQUARE[:, 0], np.ones(N), SQUARE[:, 1])
    assert {node.dims for node in found.arguments.values()} == {found.sites["y"].dims}
    assert found.responses(["y"]) == {"y"} and found.row_dims(found.sites["y"]) == 1
