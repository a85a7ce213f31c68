"""Who owns a tensor, and how a guide is saved, loaded and copied."""

import copy
import io
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide

import pyro_devguide as dg
from tests.support.guides import (
    close,
    families,
    regression,
    regression_data,
    same_values,
    seeded_draw,
    train,
)

DATA = regression_data()


def trained(family):
    guide = family(regression)
    train(regression, guide, 2, *DATA, lr=0.02)
    return guide


def saved_and_loaded(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, **options)


def snapshot(guide):
    return {key: value.clone() for key, value in guide.state_dict().items()}


@families()
def test_initialize_creates_and_registers_every_parameter(family):
    guide = family(regression).initialize(*DATA)
    parameters, values = set(guide.parameters()), snapshot(guide)
    pyro.clear_param_store()
    guide.initialize(*DATA)
    same_values(snapshot(guide), values)
    assert {p for _, p in pyro.get_param_store().named_parameters()} == parameters
    train(regression, guide, 1, *DATA, lr=0.01)
    assert {p for _, p in pyro.get_param_store().named_parameters()} == parameters


@families()
def test_two_guides_do_not_train_each_other(family):
    first = trained(family)
    values = snapshot(first)
    second = family(regression).initialize(*DATA)
    same_values(dict(second.named_parameters()), dict(first.named_parameters()))
    train(regression, second, 1, *DATA)
    same_values(snapshot(first), values)
    others = snapshot(second)
    train(regression, first, 1, *DATA)
    same_values(snapshot(second), others)
    assert any(not torch.equal(values[key], value) for key, value in snapshot(first).items())


def test_guide_for_another_model_ignores_the_first_ones_shapes():
    first = trained(dg.AutoDiagonalNormal)
    second = dg.AutoDiagonalNormal(lambda: pyro.sample("z", dist.Normal(0.0, 1.0)))
    assert second()["z"].shape == ()
    assert first(*DATA)["w"].shape == (2,)


@families("delta", "normal", "diagonal", "laplace", "structured", "gaussian", "normal_messenger")
def test_training_changes_no_tensor_given_or_returned(family):
    prior_mean, start = torch.zeros(2), torch.ones(2)

    def model():
        z = pyro.sample("z", dist.Normal(prior_mean, 1.0).to_event(1))
        u = pyro.sample("u", dist.Normal(z, 1.0).to_event(1))
        pyro.sample("y", dist.Normal(u, 1.0).to_event(1), obs=torch.full((2,), 4.0))

    init = dg.init_to_value(values={"u": start}, fallback=dg.init_to_mean)
    guide = family(model, init_loc_fn=init)
    held = [prior_mean, start, *guide().values(), *guide.median().values()]
    before = [tensor.detach().clone() for tensor in held]
    train(model, guide, 2)
    assert all(map(torch.equal, held, before))
    assert not prior_mean.requires_grad


def test_assigned_value_is_copied():
    guide, value = trained(dg.AutoNormal), torch.tensor([3.0, 4.0])
    guide.locs.w = value
    close(guide.median()["w"], value)
    train(regression, guide, 1, *DATA)
    close(value, [3.0, 4.0], atol=0)


@families()
def test_state_dict_loads_into_a_fresh_guide(family, device):
    original = trained(family)
    state = saved_and_loaded(original.state_dict(), weights_only=True)
    fresh = family(regression)
    fresh.load_state_dict(state)
    same_values(fresh.state_dict(), state)
    data = regression_data(device)
    fresh(*data)
    same_values(fresh.state_dict(), state)
    assert {p.device for p in fresh.parameters()} == {device}
    if device.type == "cpu":
        same_values(seeded_draw(fresh, *data), seeded_draw(original, *data))


def test_state_dict_loads_through_a_parent_module():
    state = torch.nn.ModuleDict({"guide": trained(dg.AutoNormal)}).state_dict()
    parent = torch.nn.ModuleDict({"guide": dg.AutoNormal(regression)})
    parent.load_state_dict(state)
    parent["guide"].initialize(*DATA)
    same_values(parent.state_dict(), state)


def test_state_dict_that_does_not_fit():
    state = trained(dg.AutoNormal).state_dict()
    state["locs.other_unconstrained"] = state.pop("locs.w_unconstrained")
    guide = dg.AutoNormal(regression)
    guide.load_state_dict(state)
    with pytest.raises(
        RuntimeError, match=r"other_unconstrained' is unexpected.*w_\w+' is missing"
    ):
        guide(*DATA)
    guide.load_state_dict(state, strict=False)
    close(guide.initialize(*DATA).locs.noise, state["locs.noise_unconstrained"])


def test_summary_before_the_first_call_asks_for_arguments():
    with pytest.raises(TypeError, match="initialize"):
        dg.AutoNormal(regression).median()


@families()
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda guide: saved_and_loaded(guide, weights_only=False)]
)
def test_copies_are_independent_and_leave_the_original_whole(family, duplicate, device):
    guide, data = family(regression), regression_data(device)
    train(regression, guide, 1, *data, lr=0.02)
    expected = seeded_draw(guide, *data)
    twin = duplicate(guide)
    train(regression, guide, 1, *data)
    assert guide.model is not None
    del guide
    same_values(seeded_draw(twin, *data), expected)
    train(regression, twin, 1, *data)


@families("normal", "iaf", "list", "gaussian", "normal_messenger")
def test_guide_that_has_not_run_can_be_copied(family):
    guide = family(regression)
    for twin in (copy.deepcopy(guide), pickle.loads(pickle.dumps(guide))):
        assert twin(*DATA)["w"].shape == (2,)


def test_model_that_cannot_be_pickled_can_be_set_again():
    def model():
        pyro.sample("b", dist.Uniform(0.0, pyro.sample("a", dist.LogNormal(0.0, 1.0))))

    loaded = saved_and_loaded(dg.AutoNormal(model).initialize(), weights_only=False)
    with pytest.raises(RuntimeError, match=r"guide\.model = model"):
        loaded()
    loaded.model = model
    assert loaded()["b"] > 0


@families("delta", "normal", "multivariate", "iaf", "list", "normal_messenger")
def test_restored_param_store(family, tmp_path):
    guide, store = trained(family), pyro.get_param_store()
    expected = seeded_draw(guide, *DATA)
    store.save(tmp_path / "params.pt")
    state = copy.deepcopy(store.get_state())
    for _ in range(2):
        train(regression, guide, 1, *DATA)
        store.set_state(state)
        same_values(seeded_draw(guide, *DATA), expected)
    pyro.clear_param_store()
    store.set_state(torch.load(tmp_path / "params.pt", weights_only=False))
    fresh = family(regression).initialize(*DATA)
    same_values(dict(fresh.named_parameters()), dict(guide.named_parameters()))


def test_stored_value_of_another_shape_is_named():
    pyro.param("AutoDiagonalNormal.loc", torch.zeros(7))
    with pytest.raises(ValueError, match=r"'AutoDiagonalNormal.loc' with shape \(7,\)"):
        dg.AutoDiagonalNormal(regression)(*DATA)
    assert pyro.param("AutoDiagonalNormal.loc").shape == (7,)


def test_pyros_own_classes_are_untouched():
    assert type(autoguide.AutoGaussian(regression)).__module__.startswith("pyro.")


def test_laplace_approximation_loads_into_a_multivariate_normal():
    mode = dg.AutoLaplaceApproximation(regression)
    train(regression, mode, 30, *DATA)
    laplace = mode.laplace_approximation(*DATA)
    fresh = dg.AutoMultivariateNormal(regression)
    fresh.load_state_dict(laplace.state_dict())
    fresh.initialize(*DATA)
    same_values(seeded_draw(fresh, *DATA), seeded_draw(laplace, *DATA))


def test_sites_that_appear_later_are_not_shared_either():
    def model(count):
        for i in range(count):
            pyro.sample(f"z_{i}", dist.Normal(1.0, 1.0))

    first, second = (dg.AutoNormalMessenger(model).initialize(1) for _ in range(2))
    first(2)
    values = snapshot(first)
    train(model, second, 2, 2)
    same_values(snapshot(first), values)


def test_model_and_guide_are_copied_together(device):
    class Model(pyro.nn.PyroModule):
        def __init__(self):
            super().__init__()
            self.w = pyro.nn.PyroSample(dist.Normal(0.0, 1.0).expand([2]).to_event(1))

        def forward(self, x, y):
            pyro.sample("y", dist.Normal(x @ self.w, 1.0).to_event(1), obs=y)

    model, data = Model(), regression_data(device, torch.float64)
    twin = copy.deepcopy(dg.Trace_ELBO()(model, dg.AutoNormal(model).initialize(*data)))
    assert twin(*data).dtype == torch.float64
    assert pyro.poutine.unwrap(twin.guide.model) is twin.model
