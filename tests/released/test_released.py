"""What each release offered and stored still works. Never regenerate a ``v0.*`` folder."""

import csv
import json
import shutil
from pathlib import Path

import more_guides
import program
import program_0_2
import program_0_3
import pyro
import pytest
import torch
from program import X, Y, regression

import pyro_devguide as dg

# The stored fits were cut short, and are opened as they are.
pytestmark = pytest.mark.filterwarnings("ignore::pyro_devguide.FitWarning")

STORED = Path(__file__).parent / "v0.1"
# One program wrote both: shortly before release 0.2, and with the release itself.
FOLDERS_0_2 = [STORED.with_name(name) for name in ("v0.2", "v0.2.0")]
in_both_folders = pytest.mark.parametrize("stored", FOLDERS_0_2, ids=lambda folder: folder.name)


def expected_in(folder):
    return json.loads((folder / "expected.json").read_text())


EXPECTED, EXPECTED_0_2 = expected_in(STORED), expected_in(FOLDERS_0_2[-1])
FOLDER_0_3 = STORED.with_name("v0.3")
EXPECTED_0_3 = expected_in(FOLDER_0_3)
since_0_2 = pytest.mark.parametrize(
    "stored", [*FOLDERS_0_2, FOLDER_0_3], ids=lambda path: path.name
)


@pytest.mark.parametrize(
    ("release", "expected"),
    [(program, EXPECTED), (program_0_2, EXPECTED_0_2), (program_0_3, EXPECTED_0_3)],
    ids=["0.1", "0.2", "0.3"],
)
def test_calls_still_bind(release, expected):
    now = release.signatures()
    for name, before in expected["signatures"].items():
        positional = [p[0] for p in before if p[1].startswith("POSITIONAL")]
        assert [p[0] for p in now[name]][: len(positional)] == positional, name
        named = {p[0] for p in before if not p[1].startswith("VAR")}
        assert named <= {p[0] for p in now[name]}, name
        required = [
            {p[0] for p in ps if not p[2] and p[1][:3] != "VAR"} for ps in (now[name], before)
        ]
        assert required[0] <= required[1], name


def test_config_keys_remain():
    def keys(schema):
        found = set()
        json.loads(
            json.dumps(schema), object_hook=lambda d: found.update(d.get("properties", ())) or d
        )
        return found

    before = keys(EXPECTED["schema"]) | keys(EXPECTED_0_2["schema"]) | keys(EXPECTED_0_3["schema"])
    assert before <= keys(json.loads(program.command("schema")))


def test_the_names_of_infer_remain():
    assert set(EXPECTED_0_2["infer"]) <= set(dg.infer.__all__)


@pytest.mark.parametrize("name", program.GUIDES)
@pytest.mark.parametrize("form", ["pickle", "state"])
def test_guides_open_and_train(name, form):
    guide = torch.load(STORED / f"{name}.{form}.pt", weights_only=form == "state")
    if form == "state":
        state, guide = guide, getattr(dg, name)(regression)
        guide.load_state_dict(state)
    tolerance = 0.05 if name == "AutoIAFNormal" else 0.01  # A flow's median comes from draws.
    assert guide.median(X, Y)["weights"].tolist() == pytest.approx(EXPECTED[name], abs=tolerance)
    assert dg.SVI(regression, guide, pyro.optim.Adam({}), dg.Trace_ELBO()).step(X, Y) < 1e4


@pytest.mark.parametrize("name", program.FITS)
def test_fits_open_and_go_on(name):
    result = dg.load_fit(STORED / f"{name}.fit.pt", regression, X, Y, **program.FITS[name])
    assert [float(v) for v in result.losses] == pytest.approx(EXPECTED[name]["losses"])
    median = result.guide.median(X, Y)["weights"].tolist()
    assert median == pytest.approx(EXPECTED[name]["median"], abs=0.005)
    longer = result.resume(steps=50)
    assert longer.steps == 200
    assert longer.draws(2000)["weights"].mean(0).tolist() == pytest.approx([0.5, 1.5], abs=0.1)


def test_run_folder_resumes(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for folder in (tmp_path, tmp_path / "run"):
        folder.chmod(0o755)
    words = "run", "config.yaml", "fit.steps=200", "output=run", "--resume"
    assert "resuming from step 100" in program.command(*words, cwd=tmp_path)
    rows = list(csv.DictReader((tmp_path / "run/summary.csv").read_text().splitlines()))
    assert float(rows[1]["mean"]) == pytest.approx(1.5, abs=0.1)


@pytest.mark.parametrize("name", more_guides.GUIDES)
def test_guides_with_subsampling_and_moving_supports_open_and_train(name):
    guide = torch.load(STORED / f"guides/{name}.pt", weights_only=False)
    expected = json.loads((STORED / "guides/medians.json").read_text())[name]
    for site, value in guide.median(more_guides.Y).items():
        torch.testing.assert_close(value, torch.tensor(expected[site], dtype=torch.float64))
    svi = dg.SVI(more_guides.model, guide, pyro.optim.Adam({}), dg.Trace_ELBO())
    assert svi.step(more_guides.Y) < 1e4


@in_both_folders
@pytest.mark.parametrize("name", program_0_2.FITS)
def test_fits_of_format_2_open_whole_and_go_on(stored, name):
    path, options = stored / f"{name}.fit.pt", {"refine": name == "chains"}
    result = dg.load_fit(path, program_0_2.effects, program_0_2.Y, **options)
    assert torch.load(path, weights_only=True)["version"] == 2
    assert result.method == ("mcmc" if name == "chains" else "variational")
    means = expected_in(stored)[name]
    tolerance = 1e-4 if name == "chains" else 0.05  # A guide's means come from draws.
    assert result.summary()["mean"].tolist() == pytest.approx(means, abs=tolerance)
    longer = result.resume(draws=9000) if name == "chains" else result.resume(steps=50)
    assert name != "chains" or len(longer.to_datatree()["posterior"]["draw"]) == 9000 // 8
    assert longer.summary()["mean"].tolist() == pytest.approx(means, abs=0.2)


@pytest.mark.parametrize("name", program_0_3.FITS)
def test_fits_of_format_3_open_whole_and_go_on(name):
    model, data, _ = program_0_3.FITS[name]
    result = dg.load_fit(path := FOLDER_0_3 / f"{name}.fit.pt", model, data)
    assert torch.load(path, weights_only=True)["version"] == 3
    assert (result.density_dtype is torch.float64) == (name == "float64")
    means = pytest.approx(EXPECTED_0_3[name], rel=0.02 if name == "float64" else 1e-3, abs=0)
    assert result.summary()["mean"].to_dict() == means
    assert result.resume(**{"steps": 10} if name == "float64" else {"draws": 12_000}).draws(5)


@since_0_2
@pytest.mark.parametrize("form", ["pickle", "state"])
def test_a_noncentred_guide_opens_and_trains(stored, form):
    model, y = program_0_2.effects, program_0_2.Y
    guide = torch.load(stored / "guide.pickle.pt", weights_only=False)
    if form == "state":
        guide = type(guide)(model)
        guide.load_state_dict(torch.load(stored / "guide.state.pt", weights_only=True))
    medians = expected_in(stored)["guide"]
    assert guide.median(y)["effect"].tolist() == pytest.approx(medians, abs=1e-4)
    assert dg.SVI(model, guide, pyro.optim.Adam({}), dg.Trace_ELBO()).step(y) < 100


@since_0_2
def test_a_run_folder_with_chains_dates_and_categories_predicts(stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    (tmp_path / "run").chmod(0o755)
    (tmp_path / "new.csv").write_text("day,shop\n2024-03-31,b\n")
    program.command("predict", "run", "new.csv", cwd=tmp_path)
    (row,) = csv.DictReader((tmp_path / "run/predictions.csv").read_text().splitlines())
    assert float(row["y_mean"]) == pytest.approx(0.5 * 30 + 3, abs=0.2)
