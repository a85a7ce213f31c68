"""Reading a million rows into a model's arguments, beside ``pandas.read_csv`` alone."""

import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.timing import Figure, report, seconds
from pyro_devguide.runner.data.arguments import ModelInputs, load_data
from pyro_devguide.runner.hashes import data_hash, file_hashes
from pyro_devguide.runner.parameters import Keywords
from pyro_devguide.runner.schema import DataSpec

ROWS = 1_000_000
ROUNDS = 9
COLUMNS = {"x": ["a", "b", "c"], "group": {"type": "category"}}


def model(x, y, count, group):
    """Only the signature matters."""


def read(spec: DataSpec) -> ModelInputs:
    """Detect the dialect, parse, check every cell, code the categories and make tensors."""
    return load_data(spec, Keywords(model), torch.float32)


def figures(path: Path) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROWS, 4)).round(6), columns=["a", "b", "c", "y"])
    table["count"] = rng.poisson(20, ROWS)
    table["group"] = rng.choice([f"site {i}" for i in range(50)], ROWS)
    gappy = table.assign(y=table["y"].mask(rng.random(ROWS) < 0.01))
    european = {"sep": ";", "decimal": ","}
    for name, frame, dialect, written in [
        ("plain CSV", table, {}, {}),
        ("semicolons, decimal commas, CRLF", table, european, {"lineterminator": "\r\n"}),
        ("1% of rows dropped for NA", gappy, {}, {"na_rep": "NA"}),
    ]:
        frame.to_csv(path, index=False, **dialect, **written)
        spec = DataSpec.model_validate({"file": path, "columns": COLUMNS, "missing": "drop"})
        calls = partial(pd.read_csv, path, **dialect), partial(read, spec)
        rounds = [[seconds(call) for call in calls] for _ in range(ROUNDS)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        yield Figure(f"{name}: runner", ours, "s")
        yield Figure(f"{name}: runner / pandas", ours / theirs, at_most=2)
    hashing = seconds(partial(file_hashes, [path])) + seconds(
        partial(data_hash, read(spec).arguments)
    )
    yield Figure("hashing the file and the tensors for the run's record", hashing, "s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        report(figures(Path(folder, "rows.csv")))
