"""``MCMC``, ``NUTS`` and ``HMC`` against closed forms, with Pyro's arguments and methods."""

import inspect
import math
import pickle
import signal
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.mcmc.util import initialize_model

import pyro_devguide as dg
from tests.support.posteriors import errors

WAITS = torch.tensor([0.5, 2.0, 1.5, 0.25])
RATE = dist.Gamma(2.0 + len(WAITS), 1.0 + WAITS.sum())
COVARIANCE = torch.tensor([[4.0, 1.8], [1.8, 1.0]])


def waits(y):
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Exponential(rate), obs=y)


def pair():
    first = pyro.sample("b", dist.Normal(0.0, 2.0))
    pyro.sample("a", dist.Normal(0.45 * first, 0.19**0.5))
    pyro.sample("c", dist.Normal(torch.zeros(2), 3.0).to_event(1))


def funnel():
    neck = pyro.sample("neck", dist.Normal(0.0, 3.0))
    with pyro.plate("rows", 4):
        pyro.sample("x", dist.Normal(0.0, (neck / 2).exp()))


def sampled(kernel, *args, draws=1500, warmup=200, driver=dg.MCMC, **options):
    mcmc = driver(kernel, draws, warmup, disable_progbar=True, **options)
    mcmc.run(*args)
    return mcmc


def briefly(kernel, *args, **options):
    with warnings.catch_warnings(action="ignore", category=dg.FitWarning):
        return sampled(kernel, *args, **{"draws": 20, "warmup": 60, **options})


def is_right(mcmc, within=0.12):
    return max(errors(mcmc.get_samples()["rate"].cpu(), RATE.mean, RATE.stddev)) < within


@pytest.mark.parametrize("name", ["MCMC", "NUTS", "HMC"])
def test_the_classes_are_pyros_with_its_arguments(name):
    ours, theirs = getattr(dg, name), getattr(pyro.infer, name)
    assert issubclass(ours, theirs)
    assert [*inspect.signature(ours).parameters] == [*inspect.signature(theirs).parameters]
    with dg.patched():
        assert getattr(pyro.infer.mcmc, name) is getattr(pyro.infer, name) is ours
    assert getattr(pyro.infer.mcmc, name) is theirs


@pytest.mark.parametrize("kind", [dg.NUTS, dg.HMC])
def test_a_conjugate_posterior(kind, capsys):
    mcmc = sampled(kind(waits), WAITS.double(), num_chains=2)
    draws = mcmc.get_samples(group_by_chain=True)["rate"]
    assert (draws.shape, draws.dtype) == ((2, 1500), torch.float64) and is_right(mcmc)
    assert mcmc.diagnostics()["divergences"] == {"chain 0": [], "chain 1": []}
    assert 0.5 < mcmc.diagnostics()["acceptance rate"]["chain 1"] <= 1
    mcmc.summary()
    assert "rate" in capsys.readouterr().out and "as native code" in mcmc.explain()


@pytest.mark.usefixtures("no_inductor")
def test_chains_stay_on_the_datas_device(gpu):
    mcmc = briefly(dg.NUTS(waits), WAITS.to(gpu), num_chains=16, draws=40)
    assert mcmc.get_samples()["rate"].device == gpu and is_right(mcmc, 0.2)
    assert "lock step" in mcmc.explain()


@pytest.mark.usefixtures("no_compiler")
def test_with_no_compiler():
    assert is_right(briefly(dg.NUTS(waits), WAITS, num_chains=16, draws=60), 0.2)


def test_neither_threads_nor_a_hook_change_the_draws():
    found, seen, before = [], [], torch.get_num_threads()
    for threads, hook in [(1, None), (2, None), (1, lambda _, *rest: seen.append(rest))]:
        torch.set_num_threads(threads)
        pyro.set_rng_seed(5)
        found.append(briefly(dg.NUTS(waits), WAITS, num_chains=2, hook_fn=hook).get_samples())
    torch.set_num_threads(before)
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)
    assert [each[1:] for each in seen[119:122]] == [
        *[("Warmup [1]", 59), ("Sample [0]", 0), ("Sample [1]", 0)]
    ]
    torch.testing.assert_close(seen[-1][0]["rate"].exp(), found[0]["rate"][-1])


def test_a_hook_may_change_the_data_or_what_the_model_reads():
    centre, settings = torch.zeros(()), {"shift": 0.0}

    def model():
        pyro.sample("x", dist.Normal(centre + settings["shift"], 1.0))

    def hook(kernel, params, stage, i):
        if (stage, i) == ("Sample", 100):
            centre.fill_(8.0)
        if (stage, i) == ("Sample", 200):
            settings["shift"] = 8.0

    with pytest.warns(dg.CaptureWarning, match="shift"):
        draws = briefly(dg.NUTS(model), draws=300, hook_fn=hook).get_samples()["x"]
    assert draws.view(3, 100)[:, 30:].mean(1).tolist() == pytest.approx([0, 8, 16], abs=0.6)


def test_a_hook_can_read_the_potential():
    def hook(kernel, params, stage, i):
        seen.append([kernel._potential_energy_last, kernel.potential_fn(params)])

    seen = []
    briefly(dg.NUTS(waits), WAITS, hook_fn=hook, warmup=5, draws=5, num_chains=2)
    torch.testing.assert_close(*torch.tensor(seen).T)


def test_either_driver_runs_the_others_kernels():
    kernel = dg.NUTS(waits)
    assert is_right(sampled(kernel, WAITS, driver=pyro.infer.MCMC, draws=700), 0.2)
    assert "as native code" in kernel.explain()
    walk = sampled(pyro.infer.RandomWalkKernel(waits), WAITS, draws=30, warmup=5)
    assert walk.get_samples()["rate"].shape == (30,) and "as in Pyro" in walk.explain()
    sliced = sampled(dg.NUTS(waits, use_multinomial_sampling=False), WAITS, draws=5, warmup=5)
    assert "Pyro's own kernel" in sliced.explain()


@pytest.mark.parametrize("full_mass", [False, True, [("b", "a")]])
def test_the_mass_matrix_has_the_form_that_was_asked_for(full_mass):
    kernel = dg.NUTS(pair, full_mass=full_mass)
    briefly(kernel, warmup=400)
    found = kernel.inverse_mass_matrix
    if full_mass is False:
        assert found["a", "b", "c"][2:].tolist() == pytest.approx([9, 9], rel=0.01)
    elif full_mass is True:
        expected = torch.block_diag(COVARIANCE.flip(0, 1), 9 * torch.eye(2))
        torch.testing.assert_close(found["a", "b", "c"], expected, atol=0.02, rtol=0)
    else:
        expected = {("b", "a"): COVARIANCE, ("c",): torch.full((2,), 9.0)}
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


def test_fixed_steps_are_taken_in_the_models_own_coordinates():
    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False}
    fixed |= {"step_size": math.pi / 100, "num_steps": 100}
    kernel = dg.HMC(funnel, **fixed)
    start = {"neck": torch.tensor(0.0), "x": torch.ones(4)}
    assert "Non-centred" not in briefly(kernel, initial_params=start).explain()
    assert kernel.step_size == math.pi / 100
    kernel = dg.HMC(potential_fn=lambda z: z["x"].square() / 2, **fixed)
    draws = briefly(kernel, initial_params={"x": torch.tensor(2.0)}, warmup=0, draws=4)
    assert draws.get_samples()["x"].tolist() == pytest.approx([-2, 2, -2, 2], abs=0.01)


@pytest.mark.parametrize("by_strategy", [False, True])
def test_a_start_is_obeyed_though_the_model_is_non_centred(by_strategy):
    start = {"neck": torch.tensor(5.0), "x": torch.arange(4.0)}
    kernel = dg.NUTS(funnel, init_strategy=dg.init_to_value(values=start) if by_strategy else None)
    kernel.initial_params = None if by_strategy else start
    kernel.setup(100)
    torch.testing.assert_close(kernel.initial_params, start)
    assert "Non-centred: x" in kernel.explain()


def test_a_funnel_is_sampled_to_its_neck():
    neck = sampled(dg.NUTS(funnel), num_chains=2).get_samples()["neck"]
    assert max(errors(neck, 0.0, 3.0)) < 0.1


def test_potentials_and_transforms():
    start, potential, transforms, _ = initialize_model(waits, (WAITS,))
    given = {"initial_params": start, "transforms": transforms}
    mcmc = sampled(dg.NUTS(potential_fn=potential), **given)
    assert is_right(mcmc) and "as native code" in mcmc.explain()
    softplus = {"rate": torch.distributions.SoftplusTransform().inv}
    assert is_right(sampled(dg.NUTS(waits, transforms=softplus), WAITS))
    with pytest.raises(ValueError, match="potential_fn"):
        mcmc.result()


def test_a_potential_need_be_defined_only_near_its_start():
    def potential(z):  # That of Gamma(3, 1).
        return z["x"].sum() - 4 * torch.linalg.cholesky(z["x"].diag()).diagonal().log().sum()

    start = {"x": torch.ones(2)}
    draws = briefly(dg.NUTS(potential_fn=potential), initial_params=start, draws=3000)
    assert max(errors(draws.get_samples()["x"], 3.0, 3**0.5)) < 0.15


def test_discrete_sites_are_summed_out_and_bounds_follow_other_sites():
    def model():
        top = pyro.sample("top", dist.Uniform(1.0, 3.0))
        pyro.sample("x", dist.Uniform(0.0, top))
        chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", 3):
            z = pyro.sample("z", dist.Bernoulli(chance))
            pyro.sample("y", dist.Normal(9 * z, 1.0), obs=torch.tensor([9.0, 9.0, 0.0]))

    draws = sampled(dg.NUTS(model), save_params=["x", "chance"], draws=3000).get_samples()
    assert {k: float(x.mean()) for k, x in draws.items()} == pytest.approx(
        {"chance": 0.6, "x": 1.0}, abs=0.05
    )


def test_float64_is_used_where_rounding_matters():
    def model(events):
        chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
        pyro.sample("events", dist.Binomial(10**9, chance), obs=events)

    mcmc = sampled(dg.NUTS(model), torch.tensor(20.0))
    draws = mcmc.get_samples()["chance"]
    assert draws.dtype == torch.float32 and "float64" in mcmc.explain()
    assert max(errors(1e9 * draws, 21.0, 21**0.5)) < 0.12 and mcmc.result().reliable


def test_data_that_fail_validation_run_as_in_pyro_unless_it_is_asked_for():
    def model(y):
        pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(2.5, 4.25))), obs=y)

    assert is_right(sampled(dg.NUTS(model), torch.tensor(3.5)))
    with pytest.raises(ValueError, match="'y'"):
        sampled(dg.NUTS(model), torch.tensor(3.5), disable_validation=False)


def test_a_model_that_cannot_be_captured_samples_and_passes_on_its_errors():
    def model(y, limit):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        if rate > limit:
            raise KeyError("mine")
        pyro.sample("y", dist.Exponential(rate).expand([4]).to_event(1), obs=y)

    with pytest.warns(dg.CaptureWarning, match="branches"):
        mcmc = briefly(dg.NUTS(model), WAITS, math.inf, draws=200)
    assert is_right(mcmc, 0.35) and "branches" in mcmc.explain()
    with pytest.raises(KeyError, match="mine"), pytest.warns(dg.CaptureWarning):
        sampled(dg.NUTS(model), WAITS, 2.5, initial_params={"rate": torch.zeros(())})


def test_trouble_brings_one_warning_that_names_sites():
    with pytest.warns(dg.FitWarning, match="diverged, at unusual values of .*'neck'") as caught:
        mcmc = sampled(dg.NUTS(funnel, full_mass=False, target_accept_prob=0.6), num_chains=2)
    assert [each.filename for each in caught] == [__file__]
    assert any(mcmc.diagnostics()["divergences"].values())
    with pytest.warns(dg.FitWarning, match="tree depth.*'[ab]'"):
        sampled(dg.NUTS(pair, full_mass=False, max_tree_depth=1))


def test_ctrl_c_keeps_the_draws_so_far():
    def interrupt(kernel, params, stage, i):
        if (stage, i) == ("Sample", 149):
            signal.raise_signal(signal.SIGINT)

    with pytest.warns(dg.FitWarning, match="stopped after 150 draws"):
        mcmc = sampled(dg.NUTS(waits), WAITS, hook_fn=interrupt)
    assert mcmc.get_samples()["rate"].shape == (150,)


def test_a_run_pickles_and_becomes_a_result_that_samples_on():
    mcmc = pickle.loads(pickle.dumps(sampled(dg.NUTS(funnel), num_chains=2)))
    result = mcmc.result()
    stored = result.to_datatree(predictive=False)["posterior"]["x"].values
    torch.testing.assert_close(torch.tensor(stored), mcmc.get_samples(group_by_chain=True)["x"])
    result = sampled(dg.NUTS(waits), WAITS, num_chains=2).result()
    assert result.reliable and result.loo().elpd < 0
    assert result.resume(draws=4000).to_datatree()["posterior"]["rate"].shape == (2, 2000)


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        ({"step_size": 0}, {}, "step_size"),
        ({"target_accept_prob": 1.0}, {}, "target_accept_prob"),
        ({"max_tree_depth": 0}, {}, "max_tree_depth"),
        ({"full_mass": ["rate"]}, {}, "full_mass"),
        ({"full_mass": [("rat",)]}, {}, "full_mass names 'rat'"),
        ({}, {"num_chains": 0}, "num_chains"),
        ({}, {"save_params": ["y"]}, "save_params names 'y'"),
        ({}, {"initial_params": {"rat": torch.zeros(())}}, "initial_params, 'rat'"),
        ({}, {"initial_params": {"rate": torch.zeros(2)}}, "initial_params, 'rate'"),
        ({}, {"initial_params": {"rate": torch.tensor(math.nan)}}, "'rate'"),
    ],
)
def test_a_bad_option_is_named(kernel, options, message):
    with pytest.raises(ValueError, match=message):
        sampled(dg.NUTS(waits, **kernel), WAITS, **options)


def test_a_model_with_no_density_names_the_site():
    def model(y):
        pyro.factor("broken", y * pyro.sample("x", dist.Normal(0.0, 1.0)))

    with pytest.raises(ValueError, match="broken"):
        sampled(dg.NUTS(model), torch.tensor(math.nan))
    with pytest.raises(ValueError, match="'y'"):
        sampled(dg.NUTS(waits), torch.tensor([1.0, math.nan]))
