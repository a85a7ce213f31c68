"""``pyro-devguide predict`` on up to a million rows: how its time grows, and its memory."""

import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import Figure, report, seconds

MODEL = """
import pyro
import pyro.distributions as dist


def model(x, group, groups, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    with pyro.plate("groups", groups):
        level = pyro.sample("level", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(level[group] + slope * x, 1.0), obs=y)
"""
CONFIG = """
model: model.py:model
data: {file: 500.csv, plate: rows, columns: {group: {type: category, count: groups}}}
output: out
"""


def figures(folder: Path) -> Iterator[Figure]:
    def command(*words: str) -> None:
        program = [sys.executable, "-m", "pyro_devguide", *words]
        subprocess.run(program, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    rng = np.random.default_rng(0)
    for rows in (500, 100_000, 1_000_000):
        x, group = rng.normal(size=rows), rng.choice(list("abcde"), rows)
        table = pd.DataFrame({"x": x, "group": group, "y": x + rng.normal(size=rows)})
        table.round(4).to_csv(folder / f"{rows}.csv", index=False)
    (folder / "model.py").write_text(MODEL)
    (folder / "config.yaml").write_text(CONFIG)
    command("run", "config.yaml")
    few, many = (seconds(partial(command, "predict", "out", f"{n}.csv")) for n in (10**5, 10**6))
    yield Figure("a million rows", many, "s")
    yield Figure("against 100,000 rows", many / few, at_most=12)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
    yield Figure("peak memory", peak / 1e9, "GB", at_most=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as path:
        report(figures(Path(path)))
