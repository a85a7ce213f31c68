"""A warm step of stock Pyro, its JIT, NumPyro and pyro_devguide, side by side.

Run ``python -m benchmarks.speed [section ...]``. All four use Adam and one particle, and read the
loss back at every step; validation is at each library's default.
"""

import argparse
import functools
import json
import os
import shutil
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


def run(device, library, workload, size=0, guide=GUIDES[0], steps=0):
    return measured(device, library, workload, size, guide, steps)


@functools.cache
def primed_cache():
    """Inductor's cache after one unrelated compile: its headers, and its probes of the CPU."""
    folder = tempfile.TemporaryDirectory()
    script = "import torch; torch.compile(torch.sin)(torch.ones(64))"
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder.name}
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], env=environment, check=True)
    return folder


@functools.cache
def measured(device, library, workload, size, guide, steps):
    """Kernels are never cached. A run of ``steps`` starts with no cache at all."""
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.contestant"]
    command += map(str, (library, workload, size, guide, device, steps))
    with tempfile.TemporaryDirectory() as folder:
        if not steps:
            shutil.copytree(primed_cache().name, folder, dirs_exist_ok=True)
        cold = {"TORCHINDUCTOR_CACHE_DIR": folder} | ({"TMPDIR": folder} if steps else {})
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | cold
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{library} failed on {workload}:\n{done.stderr}")
    return json.loads(done.stdout)


def against(device, library, label, target, *case):
    theirs, ours = run(device, library, *case), run(device, "ours", *case)
    times = f"{theirs['step'] * 1e3:,.3f} / {ours['step'] * 1e3:.3f} ms"
    name = f"{label}: {LIBRARIES[library]} / ours ({times})"
    return Figure(name, theirs["step"] / ours["step"], at_least=target)


def small(device):
    for workload, target in (("eight_schools", 30), ("logistic", 20)):
        for library, least in (("stock", target), ("jit", None), ("numpyro", 1)):
            yield against(device, library, workload, least, workload)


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


def automatic(device):
    """With a cold cache, the worst ratio over all run lengths to 1.5x Pyro's time plus a second."""
    for workload, size, steps in (("eight_schools", 0, 30_000), ("wide", 300, 12_000)):
        ours = run(device, "auto", workload, size, steps=steps)["elapsed"]
        stock = run(device, "stock", workload, size, steps=12)["elapsed"]
        each = run(device, "stock", workload, size)["step"]
        stock += [stock[-1] + each * (n + 1) for n in range(steps - len(stock))]
        worst = max(a / (1.5 * b + 1) for a, b in zip(ours, stock, strict=True))
        yield Figure(f'{workload}: compile="auto" / its allowance, at worst', worst, at_most=1)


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
    sections = {section.__name__: section for section in (small, loops, irregular, automatic)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot", metavar="FILE", help="also plot time against the number of sites")
    args = parser.parse_args()
    if unknown := set(args.sections) - sections.keys():
        parser.error(f"no section is named {min(unknown)}")
    try:
        report(f for name in args.sections or sections for f in sections[name](args.device))
    finally:
        if args.plot:
            plot(args.device, args.plot)


if __name__ == "__main__":
    main()
