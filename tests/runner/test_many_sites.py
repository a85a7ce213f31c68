"""The results of a model with thousands of sites stay small and complete."""

import io
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pyro_devguide.fitting import FitResult, plots
from pyro_devguide.runner import netcdf, report


@pytest.fixture(scope="module")
def posterior():
    rng, draws = np.random.default_rng(0), ("chain", "draw")
    variables = {f"site{i}": (draws, rng.normal(size=(1, 20))) for i in range(2000)}
    variables |= {n: ((*draws, f"{n}_dim_0"), rng.normal(size=(1, 20, 3))) for n in "ab"}
    variables["long"] = ((*draws, "rows"), rng.normal(size=(1, 20, 10_000)))
    return xr.Dataset(variables, {"chain": [0], "draw": range(20), "rows": range(1, 10_001)})


def test_every_site_is_in_the_netcdf_file(posterior, monkeypatch):
    monkeypatch.setattr(netcdf, "MAX_VARIABLES", 2)
    content = netcdf.netcdf_content(xr.DataTree.from_dict({"posterior": posterior}))
    with xr.open_datatree(io.BytesIO(content), engine="h5netcdf") as tree:
        stored = tree["posterior"]
        assert len(stored.data_vars) == 5
        assert stored["site1"].equals(posterior["site1"])
        assert list(stored["rows"][:2]) == [1, 2]
        for number, name in enumerate(["site1999", "b", "long"]):
            values = stored[f"more_sites_{number}"].sel({f"more_sites_{number}_name": name})
            np.testing.assert_array_equal(values, posterior[name])


def test_the_report_shows_a_part_and_says_so(posterior, monkeypatch):
    for module in (report, plots):
        monkeypatch.setattr(module, "MAX_PANELS", 4)
    facts = dict.fromkeys(["method", "loo", "guide", "converged", "reliable", "pareto_k", "elbo"])
    facts |= dict.fromkeys(["steps", "seconds", "density_dtype"])
    summary = pd.DataFrame({"mean": np.zeros(12_006)})
    tree, facts = xr.DataTree.from_dict({"posterior": posterior}), facts | {"problems": []}
    result = SimpleNamespace(plot_loss=bool, plot_posterior=partial(FitResult.plot_posterior, None))
    page = report.run_report("", facts, result, tree, None, summary, "")
    assert "4 of 2,003 variables" in page
    assert "500 of 12,006 rows" in page
    assert "<b>long</b> medians and 90% intervals of 10,000 values" in page
    assert len(page) < 500_000
