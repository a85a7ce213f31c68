"""Whole runs and warm steps of stock Pyro, its JIT, NumPyro and pyro_devguide, side by side.

Run ``python -m benchmarks.speed [section ...]``. All four use Adam and one particle; validation is
at each library's default. Every process starts with empty caches.
"""

import argparse
import functools
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.timing import Figure, report

LIBRARIES = {"stock": "Pyro", "jit": "Pyro JIT", "numpyro": "NumPyro", "ours": "pyro_devguide"}
GUIDES = ("AutoDiagonalNormal", "AutoNormal")
# The largest loop that each is given: their set-up grows faster than the loop does.
LARGEST = {"stock": 10_000, "jit": 100, "numpyro": 100, "ours": 10_000}
SIZES = (10, 30, 100, 1000, 10_000)
IRREGULAR = {"ragged": 300, "mixed": 300, "recurrent": 30, "gru": 30}
STEPS = 3000
# A workload, its size, and the least gain over Pyro. Loops are cut to what NumPyro can compile.
WHOLE_RUNS = [
    ("eight_schools", 0, 30),
    ("logistic", 0, 25),
    ("counts", 0, 30),
    ("mixture", 0, None),
    ("network", 0, None),
    ("smoothing", 0, 75),
    ("wide", 30, None),
    ("chain", 30, None),
    ("ragged", 30, None),
    ("mixed", 2, None),
    ("recurrent", 100, None),
    ("gru", 100, None),
]
LARGE = [
    ("logistic", 200_000),
    ("counts", 200_000),
    ("wide_by_hand", 100_000),
]


GPU_TARGETS = [("eight_schools", 0, 30), ("logistic", 0, 30), ("wide", 1000, 1000)]


class Failed(SystemExit):
    """A contestant's process did not end well."""


def run(device, library, workload, size=0, guide=GUIDES[0], steps=0):
    return measured(device, library, workload, size, guide, steps)


@functools.cache
def measured(device, library, workload, size, guide, steps):
    """The library "replay" is ours with no compiler, and "graph" ours without Triton."""
    settings = {"OMP_NUM_THREADS": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if library == "replay":
        library, settings["CC"] = "ours", "no-compiler"
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.contestant"]
    command += map(str, (library, workload, size, guide, device, steps))
    with tempfile.TemporaryDirectory() as folder:
        caches = "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"
        settings |= dict.fromkeys(caches, folder)
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"{library} ended with status {done.returncode} on {workload}:\n{done.stderr}")
    return json.loads(done.stdout)


def named(workload, size):
    return f"{workload}({size})" if size else workload


def against(device, library, label, target, *case):
    theirs, ours = run(device, library, *case), run(device, "ours", *case)
    times = f"{theirs['step'] * 1e3:,.3f} / {ours['step'] * 1e3:.3f} ms"
    name = f"{label}: {LIBRARIES[library]} / ours ({times})"
    return Figure(name, theirs["step"] / ours["step"], at_least=target)


def whole(device):
    """3,000 steps with default options and ``AutoNormal``, set-up and compiling included."""

    def ratio(library, workload, size, target):
        theirs, ours = (
            run(device, each, workload, size, GUIDES[1], STEPS)["elapsed"][-1]
            for each in (library, "auto")
        )
        name = f"{named(workload, size)}: {LIBRARIES[library]} / ours"
        return Figure(f"{name} ({theirs:,.1f} / {ours:.2f} s)", theirs / ours, at_least=target)

    for workload, size, target in WHOLE_RUNS:
        yield ratio("stock", workload, size, target)
        yield ratio("numpyro", workload, size, 3)
    for workload in ("wide", "chain"):
        yield ratio("stock", workload, 1000, 1000)


def small(device):
    for workload, target in (("eight_schools", 30), ("logistic", 20)):
        yield against(device, "stock", workload, target, workload)
        yield against(device, "jit", workload, None, workload)
        yield in_turns(workload)


def in_turns(workload):
    """Steps this short follow the machine's load, so the two take turns in one process."""
    turns = run("cpu", "turns", workload)
    theirs, ours = (1e3 * statistics.median(each) for each in zip(*turns, strict=True))
    name = f"{workload}: NumPyro / ours ({theirs:.3f} / {ours:.3f} ms)"
    return Figure(name, statistics.median(a / b for a, b in turns), at_least=5)


def loops(device):
    for workload in ("wide", "chain"):
        yield against(device, "numpyro", f"{workload}(100)", 1, workload, 100)
        for guide in GUIDES:
            yield against(
                device, "stock", f"{workload}(1000), {guide}", 3000, workload, 1000, guide
            )
    looped, by_hand = (run(device, "ours", w, 1000, GUIDES[0]) for w in ("wide", "wide_by_hand"))
    yield Figure("wide(1000): our loop / our plate", looped["step"] / by_hand["step"])
    yield Figure("wide(1000): first compiled step", looped["first"], "s", at_most=15)
    largest = run(device, "ours", "wide", 10_000)
    yield Figure("wide(10000): first compiled step", largest["first"], "s", at_most=60)
    yield Figure("wide(10000): peak memory", largest["megabytes"], "MB", at_most=2048)
    yield Figure("wide(10000): warm step", largest["step"] * 1e3, "ms")


def irregular(device):
    for workload, target in IRREGULAR.items():
        yield against(device, "stock", workload, target, workload)


def backends(device):
    """The native back end beside the other two."""
    for workload, size in [("eight_schools", 0), *LARGE]:
        native, replay, inductor = (
            run(device, each, workload, size) for each in ("ours", "replay", "inductor")
        )
        name = named(workload, size)
        yield Figure(f"{name}: native step", native["step"] * 1e3, "ms")
        yield Figure(f"{name}: replayed / native step", replay["step"] / native["step"])
        yield Figure(f"{name}: Inductor's / native step", inductor["step"] / native["step"])
        yield Figure(f"{name}: Inductor's / native first step", inductor["first"] / native["first"])
        memory = native["megabytes"] / replay["megabytes"]
        yield Figure(f"{name}: native / replayed peak memory", memory, at_most=1.1)


def automatic(device):
    """The worst ratio, over all run lengths, to 1.5x Pyro's time plus a second."""
    for workload, size in (("eight_schools", 0), ("counts", 0), ("wide", 1000)):
        ours, stock = (
            run(device, each, workload, size, GUIDES[1], STEPS)["elapsed"]
            for each in ("auto", "stock")
        )
        worst = max(a / (1.5 * b + 1) for a, b in zip(ours, stock, strict=True))
        name = f'{named(workload, size)}: compile="auto" / its allowance, at worst'
        yield Figure(name, worst, at_most=1)


def on_a_gpu(device):
    """Warm steps, the quickest to measure first. Each row says where and how both sides ran."""
    cases = [("stock", "graph", workload, size, None) for workload, size, _ in GPU_TARGETS]
    cases += [("stock", "ours", *case) for case in GPU_TARGETS]
    if importlib.util.find_spec("numpyro"):
        cases += [("numpyro", "ours", workload, 0, None) for workload, *_ in GPU_TARGETS[:2]]
    for peer, library, workload, size, target in cases:
        name = f"{named(workload, size)}: {LIBRARIES[peer]} / ours"
        try:
            sides = [run(device, each, workload, size) for each in (peer, library)]
        except Failed as error:
            print(error, file=sys.stderr)
            yield Figure(f"{name} (failed)", math.nan, at_least=target)
            continue
        notes = " / ".join(f"{each['step'] * 1e3:,.3f} ms on {each['ran_on']}" for each in sides)
        yield Figure(f"{name} ({notes})", sides[0]["step"] / sides[1]["step"], at_least=target)


def plot(device, path):
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(8, 3.2), layout="constrained")
    panels = (("step", 1e3, "Warm step (ms)"), ("first", 1, "Time to first full-speed step (s)"))
    for axes, (key, scale, title) in zip(canvas.subplots(1, 2), panels, strict=True):
        for library, label in LIBRARIES.items():
            sizes = [size for size in SIZES if size <= LARGEST[library]]
            times = [run(device, library, "wide", size)[key] * scale for size in sizes]
            axes.loglog([2 * size + 2 for size in sizes], times, "o-", label=label)
        axes.set(xlabel="Sample sites", title=title)
        axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    canvas.savefig(path, dpi=110)


def main():
    sections = {
        section.__name__: section
        for section in (whole, automatic, small, loops, irregular, backends)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default all")
    parser.add_argument("--device", default="cpu", help="a GPU has a table of its own")
    parser.add_argument("--plot", metavar="FILE", help="also plot time against the number of sites")
    args = parser.parse_args()
    if unknown := set(args.sections) - sections.keys():
        parser.error(f"no section is named {min(unknown)}")
    if args.device != "cpu":
        if args.sections or args.plot:
            parser.error("sections and --plot are for the CPU")
        report(on_a_gpu(args.device))
    try:
        report(f for name in args.sections or sections for f in sections[name](args.device))
    finally:
        if args.plot:
            plot(args.device, args.plot)


if __name__ == "__main__":
    main()
