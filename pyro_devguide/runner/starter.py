"""The small project that ``pyro-devguide init`` writes."""

from pathlib import Path

from pyro_devguide.runner.messages import RunError

_CONFIG = """\
model: models.py:regression # a file beside this one, or package.module:name
data:
  file: rows.csv # made-up rows; columns become the model's arguments, by name
  plate: rows # the model's plate that runs over the rows
seed: 0
output: out

# Optional; `pyro-devguide schema` describes every key.
# guide: {name: AutoLowRankMultivariateNormal, rank: 2}
# fit: {max_steps: 20000, batch_size: 256}
# sweep: {seed: [0, 1, 2]}
"""

_MODEL = """\
import pyro
import pyro.distributions as dist


def regression(x, y):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 10.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(intercept + slope * x, noise), obs=y)
"""


def write_starter(folder: Path) -> Path:
    """Write a config, a model and a table, unless any is there. Returns the config."""
    # The line y = 1 + 2x, with an evenly spread scatter.
    rows = (f"{i / 20:.2f},{1 + i / 10 + (i * 37 % 21 - 10) / 10:.2f}\n" for i in range(-50, 50))
    files = {"config.yaml": _CONFIG, "models.py": _MODEL, "rows.csv": "x,y\n" + "".join(rows)}
    if taken := [name for name in files if (folder / name).exists()]:
        raise RunError(f"{folder} already holds {', '.join(taken)}. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder / "config.yaml"
