"""Times one library on one workload, in a process of its own, and prints JSON."""

import json
import sys
import time

import pyro
import torch
from pyro import infer
from pyro.infer import autoguide

import pyro_devguide as dg
from benchmarks import placed_workloads, workloads
from benchmarks.timing import median_seconds, seconds

OURS = ("ours", "auto", "inductor", "graph")


def pyro_step(library, guide_name, model, args):
    guides = dg if library in OURS else autoguide
    guide = getattr(guides, guide_name)(model, init_loc_fn=autoguide.init_to_feasible)
    optim = pyro.optim.Adam({"lr": 0.01})
    if library == "inductor":
        from pyro_devguide.capture.runtime import native as backend

        backend.covers = lambda tape: False
    if library == "graph":
        from pyro_devguide.capture.runtime import inductor

        inductor._has_triton = lambda: False
    if guides is dg:
        options = {} if library == "auto" else {"compile": True}
        svi = dg.SVI(model, guide, optim, dg.SurrogateELBO(), **options)
    elif library == "jit":
        svi = infer.SVI(model, guide, optim, infer.JitTrace_ELBO(ignore_jit_warnings=True))
    else:
        svi = infer.SVI(model, guide, optim, infer.Trace_ELBO())

    def step():
        return svi.step(*args)

    def ran_on():
        places = sorted({str(p.device) for p in guide.parameters()})
        graph = svi._router.current if guides is dg else None
        return f"{' and '.join(places)}, {graph.step.backend.description if graph else 'eager'}"

    step.ran_on = ran_on
    return step


def numpyro_svi(name, guide_name, args, particles=1):
    """NumPyro's ``SVI`` on a workload's twin, its data, and a key."""
    import jax
    import numpyro

    from benchmarks import numpyro_workloads

    wanted = "cpu" if all(a.is_cpu for a in args) else "gpu"
    jax.config.update("jax_default_device", jax.devices(wanted)[0])  # It raises if there is none.
    model = getattr(numpyro_workloads, name)
    guide = getattr(numpyro.infer.autoguide, guide_name)(
        model, init_loc_fn=numpyro.infer.init_to_feasible
    )
    elbo = numpyro.infer.Trace_ELBO(particles)
    data = [jax.numpy.asarray(a.cpu().numpy()) for a in args]
    return numpyro.infer.SVI(model, guide, numpyro.optim.Adam(0.01), elbo), data, jax.random.key(0)


def numpyro_step(name, guide_name, args):
    import jax

    svi, data, key = numpyro_svi(name, guide_name, args)
    update, state = jax.jit(svi.update), None

    def step():
        nonlocal state
        state, loss = update(state or svi.init(key, *data), *data)
        return float(loss)

    step.ran_on = lambda: str(jax.tree.leaves(state)[0].device)
    return step


def numpyro_run(name, guide_name, args, steps):
    """``SVI.run`` with no progress bar, which is one ``scan`` and NumPyro's fastest way."""
    svi, data, key = numpyro_svi(name, guide_name, args)
    return seconds(lambda: float(svi.run(key, steps, *data, progress_bar=False).losses[-1]))


def elapsed_after_each(step, steps, patience):
    start, elapsed = time.perf_counter(), []
    while len(elapsed) < steps and not (len(elapsed) > 3 and elapsed[-1] - elapsed[0] > patience):
        step()
        elapsed.append(time.perf_counter() - start)
    each = (elapsed[-1] - elapsed[0]) / (len(elapsed) - 1)
    return elapsed + [elapsed[-1] + each * (n + 1) for n in range(steps - len(elapsed))]


def peak_megabytes(device):
    """On a GPU, of what torch has allocated there."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(library, name, size, guide_name, device, steps=0):
    """``steps`` asks for the time elapsed after each of so many steps, not for a warm step.

    Stock Pyro stops after three seconds, and the rest is extrapolated.
    """
    steps, sizes = int(steps), [int(size)] * (size != "0")
    torch.set_num_threads(1)
    pyro.set_rng_seed(0)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # Its imports are nobody's set-up.
    model, args = getattr(workloads, name)(*sizes)
    device = torch.device(device)
    if device.type != "cpu":
        args = [each.to(device) for each in args]
        model = model if library in OURS else getattr(placed_workloads, name)(*args)
    if library == "turns":
        pair = numpyro_step(name, guide_name, args), pyro_step("ours", guide_name, model, args)
        return [[median_seconds(step, 0.05) for step in pair] for _ in range(41)][1:]
    if library == "numpyro":
        args = workloads.ragged_groups(*sizes) if name == "ragged" else args
        if steps:
            return {"elapsed": [numpyro_run(name, guide_name, args, steps)]}
        step = numpyro_step(name, guide_name, args)
    else:
        step = pyro_step(library, guide_name, model, args)
    if steps:
        found = {"elapsed": elapsed_after_each(step, steps, 3 if library == "stock" else 1e9)}
    else:
        # TorchScript optimises on later calls.
        found = {"first": sum(seconds(step) for _ in range(3 if library == "jit" else 1))}
        found["step"] = median_seconds(step)
    return found | {"megabytes": peak_megabytes(device), "ran_on": step.ran_on()}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
