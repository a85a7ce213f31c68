"""A folder with a model, a table and a config, and the command line to run on it."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_devguide.runner.cli import main

ROOT = Path(__file__).parents[2]
IMPORTS = "import torch\nimport pyro\nimport pyro.distributions as dist\n"
REGRESSION = """
def regression(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)
"""
CONFIG = """
model: models.py:regression
data: {file: rows.csv, plate: rows}
seed: 0
output: out
"""
X = np.linspace(-2, 2, 41).round(2)
Y = (1.5 * X + np.cos(7 * X)).round(2)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Project:
    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys
        self.out = folder / "out"
        self.config = self.write("config.yaml", CONFIG)
        self.model(REGRESSION)
        self.write("rows.csv", pd.DataFrame({"x": X, "y": Y}).to_csv(index=False))

    def write(self, name, content):
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        (self.folder / name).write_bytes(content)
        return self.folder / name

    def model(self, source):
        self.write("models.py", IMPORTS + textwrap.dedent(source))

    def main(self, *words):
        self.capsys.readouterr()
        status = main([str(word) for word in words])
        return Outcome(status, *self.capsys.readouterr())

    def succeeds(self, command, *words):
        outcome = self.main(command, self.config, *words, "--traceback")
        assert outcome.status == 0, outcome.err
        return outcome

    def refusal(self, *words, command="run"):
        """The short message that a command ends with, having changed no result."""
        before = self.files()
        outcome = self.main(command, self.config, *words)
        assert outcome.status == 1
        assert "Traceback" not in outcome.err
        assert len(outcome.err) < 1200
        assert self.files() == before
        return outcome.err

    def files(self):
        return {p.name: p.read_bytes() for p in self.out.glob("[!.]*") if p.is_file()}

    def summary(self, output="out"):
        return pd.read_csv(self.folder / output / "summary.csv", index_col="site")

    def spawn(self, *words):
        """``run`` in a process of its own."""
        return subprocess.Popen(
            [sys.executable, "-m", "pyro_devguide", "run", str(self.config), *words],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
