"""cdist inside a Pyro model: the step stays captured, and the shipped example learns."""

import runpy
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

import pyro_devguide as dg
from tests.support.matrices import LAYOUTS, in_layout, random_rows, reference

ROOT = Path(__file__).parents[2]


def prototypes(distances):
    def model(x, y):
        centres = pyro.sample("centres", dist.Normal(y.new_zeros(3, x.shape[1]), 1).to_event(2))
        mean = distances(x, centres).neg().exp().sum(-1)
        with pyro.plate("rows", len(y)):
            # Under vectorised particles the centres carry a dimension of size 1 for this plate.
            pyro.sample("y", dist.Normal(mean.squeeze(-2) if mean.dim() > 1 else mean, 0.1), obs=y)

    return model


def guide(x, y):
    start = torch.linspace(-1, 1, 3 * x.shape[1], dtype=y.dtype).view(3, -1)
    pyro.sample("centres", dist.Delta(pyro.param("loc", start), event_dim=2))


def train(distances, batches, compile, **particles):
    pyro.clear_param_store()
    elbo = dg.SurrogateELBO(max_plate_nesting=1, **particles)
    svi = dg.SVI(prototypes(distances), guide, pyro.optim.Adam({"lr": 0.05}), elbo, compile=compile)
    losses = [svi.step(x, y) for x, y in batches]
    return svi, losses, pyro.param("loc").detach().clone()


@pytest.mark.parametrize("layout", [*LAYOUTS, pytest.param("csr", marks=pytest.mark.slow)])
@pytest.mark.parametrize("vectorize", [False, True])
def test_captured_steps_equal_dense_eager_ones(layout, vectorize):
    """With new values, and a new pattern of as many entries, at every step."""
    first = random_rows(10, 12)
    batches = [(first.roll(k, 1) * (1 + k), torch.rand(10).double()) for k in range(8)]
    particles = {"num_particles": 3, "vectorize_particles": vectorize}
    _, *expected = train(reference, batches, False, **particles)
    sparse = [(in_layout(x, layout), y) for x, y in batches]
    svi, *found = train(dg.cdist, sparse, True, **particles)
    assert svi.compiled, svi.explain()
    assert_close(found, expected)


def test_sites_in_a_loop_each_with_its_own_sparse_constant():
    def losses(distances, groups, compile):
        def model():
            for k, x in enumerate(groups):
                centres = pyro.param(f"centres_{k}", torch.ones(2, 12).double() / (1 + k))
                pyro.factor(f"fit_{k}", -distances(x, centres).sum())

        pyro.clear_param_store()
        optim = pyro.optim.Adam({"lr": 0.05})
        svi = dg.SVI(model, lambda: None, optim, dg.SurrogateELBO(), compile=compile)
        found = [svi.step() for _ in range(4)]
        assert svi.compiled == compile
        return found

    first = random_rows(5, 12)
    groups = [first.roll(k, 1) * (1 + k) for k in range(6)]
    sparse = [x.to_sparse() for x in groups]
    assert_close(losses(dg.cdist, sparse, True), losses(reference, groups, False))


@pytest.mark.parametrize("masked", [False, True])
def test_a_learned_sparse_side_trains_eagerly(masked):
    pattern, target = torch.tensor([[0, 0], [1, 4]]), torch.arange(6.0)[None]

    def model():
        x = torch.sparse_coo_tensor(pattern, pyro.param("values", torch.zeros(2)), (1, 6))
        pyro.factor("fit", -dg.cdist(x, target, squared=True, masked=masked).sum())

    optim = pyro.optim.SGD({"lr": 0.25})
    svi = dg.SVI(model, lambda: None, optim, dg.SurrogateELBO(), compile=True)
    with pytest.warns(dg.CaptureWarning, match="Steps run eagerly"):
        for _ in range(3):
            svi.step()
    assert_close(pyro.param("values").detach(), 0.875 * torch.tensor([1.0, 4.0]))


@pytest.mark.filterwarnings("ignore:The fit had not converged")
@pytest.mark.slow
def test_fit_stays_captured_and_finds_a_centre():
    """With squared distances as the cost, the posterior is Gaussian around the rows' mean.

    Falling back to eager steps would warn, and so fail.
    """
    rows = random_rows(15, 4, 0.4)

    def model(x):
        centre = pyro.sample("centre", dist.Normal(rows.new_zeros(1, 4), 1).to_event(2))
        pyro.factor("cost", -0.5 * dg.cdist(x, centre, squared=True).sum((-1, -2)))

    draws = dg.fit(model, rows.to_sparse(), steps=100).draws(4000)["centre"]
    assert_close(draws.mean(0)[0], rows.sum(0) / 16, atol=0.025, rtol=0)
    assert_close(draws.std(0)[0], rows.new_full((4,), 0.25), atol=0.025, rtol=0)


@pytest.mark.slow
def test_the_example_predicts_molecules_that_it_has_not_seen():
    model = runpy.run_path(ROOT / "examples/sparse_rbf.py")["radial_basis"]
    counts = scipy.sparse.load_npz(ROOT / "examples/data/freesolv_fingerprints.npz").toarray()
    x = torch.from_numpy(counts)
    y = torch.tensor(pd.read_csv(ROOT / "examples/data/freesolv.csv")["expt"].tolist())
    seen = x[:500].to_sparse(), y[:500]

    guide = dg.AutoNormal(model, init_loc_fn=dg.init_to_median)
    elbo = dg.SurrogateELBO(num_particles=2, vectorize_particles=True, max_plate_nesting=1)
    optim = pyro.optim.Adam(lambda name: {"lr": 0.01 if name == "centres" else 0.1})
    svi = dg.SVI(model, guide, optim, elbo, compile=True)
    for _ in range(600):
        svi.step(*seen)
    assert svi.compiled, svi.explain()

    trace = pyro.poutine.trace(pyro.condition(model, guide.median()))
    predicted = trace.get_trace(x[500:].to_sparse(), y[500:]).nodes["energy"]["fn"].mean
    assert (predicted - y[500:]).square().mean().sqrt() < 0.5 * y[500:].std()
