"""Everything that is settled before training: code, arguments, sites, labels and devices."""

import re

import pytest
import torch

from pyro_devguide.runner.config import load_config
from pyro_devguide.runner.experiment import load_experiment


def rows(outcome):
    return {" ".join(line.split()) for line in outcome.out.splitlines()}


def test_check_shows_each_site_and_writes_nothing(project, device):
    shown = rows(project.succeeds("check", f"device={device}", "dtype=float64"))
    assert f"slope latent () {device} float64" in shown
    assert f"y observed (41,) {device} float64" in shown
    assert not project.out.exists()
    assert torch.get_default_dtype() == torch.float32


def test_a_model_without_data_is_placed_too(project, device):
    project.model("def regression():\n    pyro.sample('z', dist.Normal(0.0, 1.0))")
    outcome = project.succeeds("check", "data={}", f"device={device}", "dtype=float64")
    assert f"z latent () {device} float64" in rows(outcome)


@pytest.mark.parametrize(
    ("mean", "kinds"),
    [
        ("a[0] * g", ("float32", "float32")),
        ("a[g]", ("int64", "float32")),
        ("a[g[torch.arange(3)] - 1]", ("int64", "float32")),
        ("torch.stack([g, g], -1) @ a[:2]", ("float32", "float32")),
        ("torch.nn.functional.one_hot(g, 3).float() @ a", ("int64", "float32")),
        ("a[0] * y[g]", ("int64", "float32")),
        ("list(a)[g.max().item()] * y.max().item()", ("int64", "float32")),
        ("torch.where(flag, a[0], a[g])", ("int64", "bool")),
        ("a[flag].sum()", ("float32", "bool")),
        ("a[0] * (1 - flag)", ("float32", "float32")),
    ],
)
def test_whole_numbers_become_what_the_model_needs(project, mean, kinds):
    project.write("rows.csv", "g,flag,y\n1,true,0\n2.0,FALSE,1\n1,true,1\n")
    project.model(f"""
        def regression(g, flag, y):
            a = pyro.sample("a", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
            with pyro.plate("rows", 3):
                pyro.sample("y", dist.Bernoulli(logits={mean}), obs=y)
    """)
    expected = zip(["g", "flag", "y"], [*kinds, "float32"], strict=True)
    assert rows(project.succeeds("check")) >= {f"{n} argument (3,) cpu {k}" for n, k in expected}


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model=absent.py:f", "there is no file .*absent.py"),
        ("model=models.py:regresion", "Did you mean 'regression'"),
        ("model=models.py", "file.py:name or package.module:name"),
        ("model=no_such_package.models:f", "No module named 'no_such_package'"),
        ("model.scael=1", "model: there is no argument 'scael'"),
        ("guide=AutoNorml", "Did you mean 'AutoNormal'"),
        ("guide={name: AutoLowRankMultivariateNormal, rnk: 2}", "Did you mean 'rank'"),
        ("guide={name: AutoNormal, init_scale: -1.0}", "init_scale"),
        ("guide={name: AutoNormal, init_loc_fn: init_to_medain}", "Did you mean 'init_to_median'"),
        ("elbo={name: Trace_ELBO, particles: 2}", "Did you mean 'num_particles'"),
        ("optimizer=Adan", "Did you mean 'Adam'"),
        ("optimizer={name: Adam, lr: -1}", "learning rate"),
        ("device=cuda:99", "'cuda:99' is not available.*auto, cpu"),
        ("device=gpu", "'gpu' is not available"),
        ("device=meta", "'meta' is not available"),
        ("data.file=absent.csv", "absent.csv: No such file"),
        ("data.plate=row", "no plate 'row'. Did you mean 'rows'"),
        ("data.columns.x=z", "no column 'z'"),
        ("data.columns.xx=x", "no argument 'xx'. Did you mean 'x'"),
        ("data.values.z=1", "no argument 'z'"),
        ("data.values.x=[1]", "more than one column could be 'x'"),
        ("data.columns.x={type: category, labels: rws}", "no plate or site 'rws'"),
        ("data.columns.x={type: category, labels: slope}", "41 labels do not fit 'slope'"),
        ("data={}", "the config gives no data"),
        ("output=rows.csv", "cannot write to the output folder"),
    ],
)
def test_bad_input_is_refused_before_training(project, override, expected):
    assert re.search(expected, project.refusal(override))


def test_a_bad_cell_is_refused_with_its_line(project):
    project.write("rows.csv", "Title\n\nx;y\n1,5;2\n2;zwei\n")
    assert "rows.csv, line 5, column 'y': 'zwei' is not a number" in project.refusal()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def regression(x, y):\n    x.sum() + undefined", "line 5, in regression\n    x.sum() +"),
        ("def regression(x, y):\n    dist.Normal(0.0, -1.0)", "line 5, in regression"),
        ("def regression(x, y:\n    pass", "SyntaxError"),
        ("1 / 0", "line 4, in <module>\n    1 / 0"),
        ("def regression(x, y):\n    pass", "nothing to fit"),
    ],
)
def test_a_fault_in_the_model_shows_its_line(project, source, expected):
    project.model(source)
    assert expected in project.refusal()


@pytest.mark.parametrize(
    ("signature", "likelihood", "expected"),
    [
        ("x, target=None", "dist.Normal(mu, 1.0), obs=target", "'target', so nothing is observed"),
        ("x, y", "dist.LogNormal(mu, 1.0), obs=y", "at index [0], which LogNormal cannot produce"),
        ("x, y", "dist.Normal(mu, 1.0), obs=y[:, None]", "invalid log_prob shape"),
    ],
)
def test_data_that_does_not_suit_the_model(project, signature, likelihood, expected):
    project.model(f"""
        def regression({signature}):
            mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
            with pyro.plate("rows", len(x)):
                pyro.sample("y", {likelihood})
    """)
    assert expected in project.refusal()


@pytest.mark.parametrize(
    "mean",
    [
        "a[g]",
        "a.gather(0, g)",
        "a.index_select(0, g)",
        "torch.nn.functional.one_hot(g, 3).float() @ a",
        "torch.stack([list(a)[i] for i in g.tolist()])",
        "a.expand(3, 3)[y, g]",
    ],
)
def test_indices_that_start_at_one_are_blamed_for_their_range(project, mean):
    project.write("rows.csv", "g,y\n1,0\n2,1\n3,1\n")
    project.model(f"""
        def regression(g, y):
            a = pyro.sample("a", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
            pyro.sample("y", dist.Normal({mean}, 1.0).to_event(1), obs=y)
    """)
    said = project.refusal()
    assert "\n'g' runs from 1 to 3. Indices start at 0." in said
    assert "must be long" not in said


def test_classes_that_start_at_one_are_blamed_for_their_range(project):
    project.write("rows.csv", "y\n1\n2\n3\n")
    project.model("""
        def regression(y):
            shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
            pyro.sample("y", dist.Categorical(shares).expand([3]).to_event(1), obs=y)
    """)
    assert "Its classes start at 0" in project.refusal()


def test_a_wide_prior_is_no_fault(project):
    project.model("""
        def regression(y):
            log_scale = pyro.sample("log_scale", dist.Normal(-10.0, 1e6).expand([20]).to_event(1))
            with pyro.plate("rows", len(y)):
                pyro.sample("y", dist.Normal(0.0, log_scale.exp().min()), obs=y)
    """)
    assert "20 latent and 41 observed" in project.succeeds("check").out


def test_options_and_inline_values_reach_the_code(project):
    project.write("helper.py", "SCALE = 2.0")
    project.model("""
        from helper import SCALE

        def load(rows):
            return {"index": torch.arange(rows), "y": torch.ones(rows, dtype=torch.float64)}

        def regression(index, y, weights, size, centred=True, country="se", **rest):
            pyro.sample("a", dist.Normal(0.0, SCALE))
    """)
    project.write(
        "config.yaml",
        """
        model: models.py:regression
        data:
          function: {name: models.py:load, rows: 2}
          values: {weights: [[1, 2.5]], size: 3, centred: no, country: no, extra: 1e-3}
        guide: {name: autonormal, init_scale: 1, init_loc_fn: init_to_median}
        elbo: {name: Trace_ELBO, num_particles: 2, vectorize_particles: no}
        optimizer: {name: ClippedAdam, lr: 1e-3, betas: [0.9, 0.99]}
        """,
    )
    experiment = load_experiment(load_config(project.config))
    arguments = dict(experiment.arguments)
    dtypes = [arguments.pop(name).dtype for name in ("index", "y", "weights")]
    assert dtypes == [torch.int64, torch.float32, torch.float32]
    assert arguments == {"size": 3, "centred": False, "country": "no", "extra": 0.001}
    assert experiment.elbo.vectorize_particles is False
    assert experiment.optimizer.pt_optim_args == {"lr": 0.001, "betas": (0.9, 0.99)}
    assert "could be a switch or a word" in project.refusal("data.values.size=no")


@pytest.mark.parametrize(("plate", "other_size"), [("groups", 2), ("regions", 5)])
def test_categories_find_their_plate(project, plate, other_size):
    project.write("rows.csv", "y,group\n0,north\n1,south\n1,north\n")
    project.model(f"""
        def regression(group, y):
            with pyro.plate("other", {other_size}):
                pyro.sample("b", dist.Normal(0.0, 1.0))
            with pyro.plate("{plate}", 2):
                a = pyro.sample("a", dist.Normal(0.0, 1.0))
            with pyro.plate("rows", 3):
                pyro.sample("y", dist.Normal(a[group], 1.0), obs=y)
    """)
    config = load_config(project.config, ["data.columns.group.type=category"])
    assert load_experiment(config).coords == {plate: ["north", "south"]}
