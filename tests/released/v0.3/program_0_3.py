"""A user's program against release 0.3. ``python program_0_3.py`` writes what it stores."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch

import pyro_devguide as dg

Y = torch.tensor([1.2, -0.3, 0.9, 2.1])
EVENTS = torch.tensor([40.0])
CONFIG = """\
model: program_0_3.py:trend
data:
  file: rows.csv
  plate: rows
  columns:
    day: {type: date}
    shop: {type: category, count: shops}
    y: {from: sales, occurrence: 2}
fit: {chains: 4, draws: 2000}
draws: 80
output: run
"""


def effects(y):
    spread = pyro.sample("spread", dist.LogNormal(0.0, 0.5))
    with pyro.plate("groups", len(y)):
        effect = pyro.sample("effect", dist.Normal(0.0, spread))
        pyro.sample("y", dist.Normal(effect, 1.0), obs=y)


def rare(events):
    chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
    with pyro.plate("rows", len(events)):
        pyro.sample("events", dist.Binomial(1e9, chance), obs=events)


def trend(day, shop, shops, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("shops", shops):
        level = pyro.sample("level", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(day)):
        pyro.sample("y", dist.Normal(level[shop] + slope * day, 0.5), obs=y)


def sampled():
    mcmc = dg.MCMC(dg.NUTS(effects), 500, num_chains=4, disable_progbar=True)
    mcmc.run(Y)
    return mcmc.result()


# By name: the model, its data, and what makes the result.
FITS = {
    "nuts": (effects, Y, sampled),
    "float64": (rare, EVENTS, lambda: dg.fit(rare, EVENTS, refine=False)),
    "chains": (effects, Y, lambda: dg.fit(effects, Y, chains=4, coords={"groups": list("abcd")})),
}


def signatures():
    """Each public callable's parameters: name, kind, and whether it has a default."""
    found = {name: getattr(dg, name) for name in dg.__all__}
    owners = "SVI FitResult SurrogateELBO Predictive LogDensity AutoNormal MCMC NUTS"
    for name in owners.split():
        for method, value in inspect.getmembers(getattr(dg, name), inspect.isfunction):
            if not method.startswith("_") and value.__module__.startswith("pyro_devguide"):
                found[f"{name}.{method}"] = value
    del found["FitResult"], found["FitWarning"], found["CaptureWarning"]
    return {
        name: [
            [p.name, p.kind.name, p.default is not p.empty]
            for p in inspect.signature(value).parameters.values()
        ]
        for name, value in found.items()
    }


def command(*words, cwd=None):
    done = subprocess.run(
        [sys.executable, "-m", "pyro_devguide", *words], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def store(folder):
    expected = {"signatures": signatures(), "schema": json.loads(command("schema"))}
    for name, (_, _, make) in FITS.items():
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        result = make()
        result.save(folder / f"{name}.fit.pt")
        expected[name] = result.summary()["mean"].to_dict()
    torch.save(result.guide, folder / "guide.pickle.pt")
    torch.save(result.guide.state_dict(), folder / "guide.state.pt")
    expected["guide"] = result.guide.median(Y)["effect"].tolist()
    rows = [f"2024-03-{d + 1:02},{'ab'[d % 2]},0,{0.5 * d + 3 * (d % 2)}" for d in range(20)]
    rows.insert(5, "# Not counted:\n#2024-03-06,b,0,99")
    (folder / "rows.csv").write_text("\n".join(["day,shop,sales,sales", *rows, ""]))
    (folder / "config.yaml").write_text(CONFIG)
    command("run", "config.yaml", cwd=folder)
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    import program_0_3  # So that pickles name this module, not __main__.

    program_0_3.store(Path(__file__).resolve().parent)
