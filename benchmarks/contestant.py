"""Times one library on one workload, in a process of its own, and prints JSON."""

import json
import resource
import sys
import time
from contextlib import nullcontext

import pyro
import torch
from pyro import infer
from pyro.infer import autoguide

import pyro_devguide as dg
from benchmarks import workloads
from benchmarks.timing import median_seconds, seconds


def pyro_step(library, guide_name, model, args):
    guides = dg if library in ("ours", "auto") else autoguide
    guide = getattr(guides, guide_name)(model, init_loc_fn=autoguide.init_to_feasible)
    optim = pyro.optim.Adam({"lr": 0.01})
    if guides is dg:
        options = {"compile": True} if library == "ours" else {}
        svi = dg.SVI(model, guide, optim, dg.SurrogateELBO(), **options)
    elif library == "jit":
        svi = infer.SVI(model, guide, optim, infer.JitTrace_ELBO(ignore_jit_warnings=True))
    else:
        svi = infer.SVI(model, guide, optim, infer.Trace_ELBO())
    return lambda: svi.step(*args)


def numpyro_step(name, guide_name, args):
    import jax
    import numpyro

    from benchmarks import numpyro_workloads

    model = getattr(numpyro_workloads, name)
    guide = getattr(numpyro.infer.autoguide, guide_name)(
        model, init_loc_fn=numpyro.infer.init_to_feasible
    )
    svi = numpyro.infer.SVI(model, guide, numpyro.optim.Adam(0.01), numpyro.infer.Trace_ELBO())
    data, update = [jax.numpy.asarray(a.cpu().numpy()) for a in args], jax.jit(svi.update)
    state = None

    def step():
        nonlocal state
        state, loss = update(state or svi.init(jax.random.key(0), *data), *data)
        return float(loss)

    return step


def main(library, name, size, guide_name, device, steps=0):
    """``steps`` asks for the time elapsed after each of so many steps, not for a warm step."""
    torch.set_num_threads(1)
    pyro.set_rng_seed(0)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # Its imports are nobody's set-up.
    with nullcontext() if device == "cpu" else torch.device(device):
        model, args = getattr(workloads, name)(*filter(None, [int(size)]))
        if library == "numpyro":
            step = numpyro_step(name, guide_name, args)
        else:
            step = pyro_step(library, guide_name, model, args)
        if int(steps):
            start, elapsed = time.perf_counter(), []
            for _ in range(int(steps)):
                step()
                elapsed.append(time.perf_counter() - start)
            return {"elapsed": elapsed}
        first = seconds(step)
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        for _ in range(2 if library == "jit" else 0):  # TorchScript optimises on later calls.
            first += seconds(step)
        return {"first": first, "step": median_seconds(step), "megabytes": megabytes}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
