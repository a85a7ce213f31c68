"""The eager ELBO: speed beside Storchastic and Pyro, growth with the sites, and variance.

Run ``python -m benchmarks.elbo``, or name some of ``storchastic wide growth variance``.
"""

import argparse
import importlib.util
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import infer

import pyro_devguide as dg
from benchmarks.timing import Figure, median_seconds, report, seconds

INSTALL = "pip install --no-deps storchastic==0.3.7 entmax"


def coin_costs(count: int, estimator: str = "gumbel_softmax") -> Callable[[], object]:
    p = torch.tensor(0.5, requires_grad=True)
    options = {"estimator": estimator, "temperature": 1.0}

    def program() -> None:
        for i in range(count):
            dg.add_cost(f"cost_{i}", pyro.sample(f"z_{i}", dist.Bernoulli(p), infer=options))

    return lambda: dg.surrogate_loss(program).backward()


def wide(groups: int, guides: Any = dg, elbos: Any = dg) -> Callable[[], object]:
    y = torch.randn(groups, 5)

    def model() -> None:
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = pyro.sample("tau", dist.HalfNormal(1.0))
        for i in range(groups):
            theta = pyro.sample(f"theta_{i}", dist.Normal(mu, tau))
            pyro.sample(f"y_{i}", dist.Normal(theta, 1.0).expand([5]).to_event(1), obs=y[i])

    guide = guides.AutoDiagonalNormal(model)
    return infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), elbos.Trace_ELBO()).step


def discrete_chain(length: int, elbos: Any = dg) -> Callable[[], object]:
    shift = torch.tensor(0.1, requires_grad=True)

    def chain(shift: torch.Tensor | float) -> None:
        z = torch.tensor(0.0)
        for t in range(length):
            z = pyro.sample(f"z_{t}", dist.Bernoulli(logits=z + shift))

    elbo = elbos.TraceGraph_ELBO()
    return lambda: elbo.loss_and_grads(partial(chain, 0.0), partial(chain, shift))


def against_storchastic() -> Iterator[Figure]:
    if importlib.util.find_spec("storch") is None:
        print(f"| Storchastic is missing. Install it with `{INSTALL}` | | not measured |")
        return
    import storch

    def theirs(count: int) -> None:
        p = torch.tensor(0.5, requires_grad=True)
        for i in range(count):
            z = storch.method.GumbelSoftmax(f"z_{i}")(torch.distributions.Bernoulli(p))
            storch.add_cost(z, f"cost_{i}")
        storch.backward()

    theirs(10), coin_costs(10)()
    ours, peer = seconds(coin_costs(10_000)), seconds(partial(theirs, 10_000))
    yield Figure("10,000 Gumbel-softmax costs, forward and backward", ours, "s")
    yield Figure("Speed-up over Storchastic", peer / ours, at_least=2)


def against_pyro() -> Iterator[Figure]:
    def warm(step: Callable[[], object]) -> float:
        pyro.clear_param_store()
        step()
        return median_seconds(step, least=5)

    ours, peer = warm(wide(1000)), warm(wide(1000, infer.autoguide, infer))
    yield Figure("Eager step on `wide(1000)`", ours, "s")
    yield Figure("Speed-up over Pyro", peer / ours, at_least=1.5)
    ours, peer = seconds(discrete_chain(200)), seconds(discrete_chain(200, infer))
    yield Figure("Speed-up over Pyro's `TraceGraph_ELBO`, chain of 200", peer / ours)


def footprint(
    build: Callable[[int], Callable[[], object]], size: int, steps: int
) -> tuple[float, int]:
    """CPU seconds of a warm step, and the growth of peak memory. It needs a process of its own."""
    build(10)()
    pyro.clear_param_store()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step = build(size)
    step()
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    start = time.process_time()
    for _ in range(steps):
        step()
    return (time.process_time() - start) / steps, grown


def growth() -> Iterator[Figure]:
    cases = [
        ("`wide`, 500 to 5,000 groups", wide, 500),
        ("Gumbel-softmax, 1,000 to 10,000 costs", coin_costs, 1000),
        ("Score function, chain of 300 to 3,000", discrete_chain, 300),
    ]
    context = multiprocessing.get_context("forkserver")  # A spawned child inherits our peak memory.
    context.set_forkserver_preload(["pyro_devguide.elbo", "pyro_devguide.guides"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name, build, size in cases:
            # Equal work on both sides, so that both meet their share of garbage collections.
            small = pool.apply(footprint, (build, size, 10))
            large = pool.apply(footprint, (build, 10 * size, 1))
            yield Figure(f"{name}: time", large[0] / small[0], at_most=13)
            yield Figure(f"{name}: memory", large[1] / small[1], at_most=13)


def variance(draws: int = 300) -> Iterator[Figure]:
    """In each of 20 rows, three separate chains of two Bernoulli sites and an observation."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)  # The same model, whichever parts ran before.
    weights, y = 2 * torch.randn(2, 3), torch.randn(20, 3)
    logits = pyro.param("logits", 0.5 * torch.randn(2, 20, 3))

    def model(options: dict[str, Any]) -> None:
        with pyro.plate("rows", 20):
            for unit in range(3):
                a = pyro.sample(f"a_{unit}", dist.Bernoulli(0.3))
                b = pyro.sample(f"b_{unit}", dist.Bernoulli(logits=weights[0, unit] * a))
                pyro.sample(f"y_{unit}", dist.Normal(weights[1, unit] * b, 1.0), obs=y[:, unit])

    def guide(options: dict[str, Any]) -> None:
        first, second = pyro.param("logits")
        with pyro.plate("rows", 20):
            for unit in range(3):
                a = pyro.sample(f"a_{unit}", dist.Bernoulli(logits=first[:, unit]), infer=options)
                pyro.sample(f"b_{unit}", dist.Bernoulli(logits=second[:, unit] + a), infer=options)

    def gradient(elbo: infer.ELBO, options: dict[str, Any]) -> torch.Tensor:
        logits.grad = None
        elbo.loss_and_grads(model, guide, options)
        return logits.grad

    exact = gradient(infer.TraceEnum_ELBO(max_plate_nesting=1), {"enumerate": "parallel"})
    decaying = {"baseline": {"use_decaying_avg_baseline": True}}
    four = {"num_particles": 4, "vectorize_particles": True, "max_plate_nesting": 1}
    gumbel = {"estimator": "gumbel_softmax"}
    cases = [
        ("Pyro `Trace_ELBO`", infer.Trace_ELBO(), {}),
        ("Pyro `TraceGraph_ELBO`", infer.TraceGraph_ELBO(), {}),
        ("Pyro `TraceGraph_ELBO`, decaying baseline", infer.TraceGraph_ELBO(), decaying),
        ("Pyro `TraceGraph_ELBO`, 4 particles", infer.TraceGraph_ELBO(**four), {}),
        ("`score_function`", dg.SurrogateELBO(), {}),
        ("`score_function`, decaying baseline", dg.SurrogateELBO(), decaying),
        ("`score_function`, 4 particles", dg.SurrogateELBO(**four), {}),
        ("Leave-one-out, 4 particles", dg.SurrogateELBO(**four), {"baseline": "leave_one_out"}),
        ("`disarm`", dg.SurrogateELBO(), {"estimator": "disarm"}),
        ("`gumbel_softmax`", dg.SurrogateELBO(), gumbel),
        ("`gumbel_softmax`, straight-through", dg.SurrogateELBO(straight_through=True), gumbel),
    ]
    for name, elbo, options in cases:
        for _ in range(30):  # Lets a decaying baseline settle.
            gradient(elbo, options)
        start = time.process_time()
        sample = torch.stack([gradient(elbo, options) for _ in range(draws)])
        note = f"at {(time.process_time() - start) / draws * 1e3:.1f} ms"
        spread = sample.var(0).sum().item()
        if options is gumbel:
            note += f", squared bias {(sample.mean(0) - exact).square().sum() - spread / draws:.1f}"
        yield Figure(f"{name}: variance", spread, note)


PARTS = {
    "storchastic": against_storchastic,
    "wide": against_pyro,
    "growth": growth,
    "variance": variance,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all by default")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"no part named {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    pyro.set_rng_seed(0)
    report(figure for name in names for figure in PARTS[name]())
