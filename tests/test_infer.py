"""``pyro_devguide.infer``, and ``patched``."""

import importlib
import sys

import pyro.infer.autoguide
import pyro.infer.reparam
import pytest
import torch
from pyro.contrib.forecast import Forecaster, ForecastingModel

import pyro_devguide as dg
from pyro_devguide import infer
from tests.support.paths import Y, normal_mean


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [(pyro.infer, infer), (pyro.infer.autoguide, infer.autoguide), (pyro.infer.mcmc, infer.mcmc)],
)
def test_every_name_is_ours_or_else_pyros(theirs, ours):
    assert ours.__all__ == list(theirs.__all__)
    for name in theirs.__all__:
        assert getattr(ours, name) is getattr(dg if name in dg.__all__ else theirs, name)


def test_pyros_modules_are_there_unless_they_would_pass_off_a_class_as_ours():
    assert importlib.import_module("pyro_devguide.infer.reparam") is pyro.infer.reparam
    assert importlib.import_module("pyro_devguide.infer.mcmc.util") is pyro.infer.mcmc.util
    assert importlib.import_module("pyro_devguide.infer.mcmc.api").MCMC is dg.MCMC
    assert pyro.infer.reparam.__name__ == "pyro.infer.reparam"
    with pytest.raises(ImportError):
        importlib.import_module("pyro_devguide.infer.svi")


def test_a_library_gets_our_classes_and_is_captured(no_compiler):
    class Level(ForecastingModel):
        def model(self, zero_data, covariates):
            level = pyro.sample("level", pyro.distributions.Normal(0.0, 10.0))[..., None]
            with self.time_plate:
                jitter = pyro.sample("jitter", pyro.distributions.Normal(0.0, 0.01))
            self.predict(pyro.distributions.Normal(0.0, 0.1), level + jitter[..., None] + zero_data)

    options = {"num_steps": 300, "learning_rate": 0.5, "learning_rate_decay": 0.01}
    with dg.patched():
        fitted = Forecaster(Level(), torch.full((20, 1), 3.0), torch.zeros(20, 0), **options)
    assert type(fitted.guide) is dg.AutoNormal
    assert fitted.guide.median()["level"].item() == pytest.approx(3, abs=0.1)
    forecast = fitted(torch.full((20, 1), 3.0), torch.zeros(25, 0), num_samples=50)
    assert forecast.shape == (50, 5, 1) and forecast.mean().item() == pytest.approx(3, abs=0.3)


def test_it_is_undone_also_after_an_error_and_in_modules_imported_meanwhile(tmp_path, monkeypatch):
    (tmp_path / "takes_pyros.py").write_text("from pyro.infer import SVI as Trainer")
    (tmp_path / "takes_ours.py").write_text("from pyro_devguide import SVI")
    monkeypatch.syspath_prepend(tmp_path)
    stock = pyro.infer.SVI
    with pytest.raises(KeyError), dg.patched():
        with dg.patched():
            theirs, ours = map(importlib.import_module, ["takes_pyros", "takes_ours"])
        assert theirs.Trainer is pyro.infer.SVI is dg.SVI
        raise KeyError
    del sys.modules["takes_pyros"], sys.modules["takes_ours"]
    assert theirs.Trainer is pyro.infer.SVI is stock and ours.SVI is dg.SVI
    assert pyro.infer.autoguide.AutoNormal is not dg.AutoNormal


def test_our_own_code_works_while_patched(no_compiler):
    with dg.patched():
        guide = dg.AutoGuideList(normal_mean)
        guide.append(pyro.infer.autoguide.guides.AutoDelta(normal_mean))
        assert dg.Predictive(normal_mean, guide=guide, num_samples=30)(Y)["y"].shape == (30, 3)
        result = dg.fit(normal_mean, Y)
    assert result.draws(2000)["z"].mean().item() == pytest.approx(7 / 4, abs=0.05)


def test_a_librarys_isinstance_answers_as_without_patching():
    pairs = [(n, m) for m in (pyro.infer, pyro.infer.autoguide) for n in m.__all__]
    stock = [each for n, m in pairs if isinstance(each := getattr(m, n), type)]
    expected = [[issubclass(a, b) for b in stock] for a in stock]
    guide, metaclass = pyro.infer.autoguide.AutoNormal(normal_mean), type(dg.AutoNormal)
    with dg.patched():
        ours = [each for n, m in pairs if isinstance(each := getattr(m, n), type)]
        for kinds in (stock, ours):
            assert [[issubclass(a, b) for b in ours] for a in kinds] == expected

        class Derived(pyro.infer.autoguide.AutoNormal):
            pass

        assert isinstance(guide, pyro.infer.autoguide.AutoNormal) and not isinstance(guide, Derived)
    assert type(dg.AutoNormal) is metaclass and not isinstance(guide, dg.AutoNormal)
