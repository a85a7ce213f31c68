"""Configs: YAML as people type it, its limits, overrides, and the commands that print them."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_devguide.runner import safe_yaml
from pyro_devguide.runner.messages import RunError
from tests.support.project import CONFIG


def resolved(project, *overrides):
    return yaml.safe_load(project.succeeds("config", *overrides).out)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1E3", 1000.0),
        ("-.5", -0.5),
        ("no", "no"),
        ("False", False),
        ("010", 10),
        ("10_000", 10000),
        ("2024_01", "2024_01"),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("{1: a, null: b}", {"1": "a", "null": "b"}),
        ("[&a {x: 1, y: 1}, {<<: *a, y: 2}]", [{"x": 1, "y": 1}, {"x": 1, "y": 2}]),
    ],
)
def test_yaml_means_what_it_looks_like(text, value):
    assert repr(safe_yaml.parse(text, "test")) == repr(value)


WORDS = st.sampled_from(["no", "1e-3", "010", "null", "1:30", ".INF", "tRue", "<<", "="])
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | WORDS,
    lambda inner: st.lists(inner) | st.dictionaries(st.text("abc.") | WORDS, inner),
    max_leaves=8,
)


@settings(max_examples=30)
@given(PLAIN)
def test_what_is_written_reads_back(value):
    assert safe_yaml.parse(safe_yaml.dump(value), "test") == value


@given(st.lists(st.sampled_from([*"[]{}:,-&*!?|'\"\n a1", "!!int ", "!!bool ", "<<: ", "!!map "])))
def test_any_text_is_parsed_or_refused(pieces):
    try:
        safe_yaml.dump(safe_yaml.parse("".join(pieces), "test"))
    except RunError as error:
        assert str(error).startswith("test")


BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 15)
)
TOWER = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}]\n" for i in range(1, 50))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CONFIG + "sede: 1", "unknown key 'sede'. Did you mean 'seed'?"),
        (CONFIG + "fit: {step: 1}", "fit: unknown key 'step'. Did you mean 'steps'?"),
        (CONFIG + "seed: 1", "line 5: duplicate key 'seed', first on line 3"),
        (CONFIG + "fit: {steps: 0}", "fit.steps: should be greater than 0"),
        (CONFIG + "fit: {steps: 1.5}", "fit.steps: should be a valid integer"),
        (CONFIG + "draws: true", "draws: expected a number"),
        (CONFIG + "dtype: float", "'float32', 'float64'"),
        (CONFIG + "fit:\n\tsteps: 1", "line 6"),
        ("seed: 0", "the key model is required"),
        ("model: m.py:f\nfit: {batch_size: 8}", "fit.batch_size needs data.plate"),
        ("model: m.py:f\ndata: {encoding: klingon}", "unknown encoding 'klingon'"),
        ("", "is empty"),
        ("- a", "does not hold keys and values"),
        ("model: !!python/name:os.getcwd ''", "could not determine a constructor"),
        ("a: &a [*a]", "the alias *a contains itself"),
        pytest.param(BOMB, "limit of 100,000 values", id="aliases"),
        pytest.param(TOWER, "limit of 20 levels", id="nested aliases"),
        pytest.param("a: " + "[" * 50_000, "limit of 20 levels", id="nesting"),
        pytest.param("# " + "x" * 300_000, "limit of 256 KiB", id="size"),
    ],
)
def test_a_bad_config_is_refused(project, text, expected):
    project.write("config.yaml", text)
    assert expected in project.refusal()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_config_saved_on_windows_or_copied_from_a_page(project, encoding):
    clean = resolved(project)
    text = "# café" + CONFIG.replace("seed: ", "seed:\xa0").replace("\n", "\r\n")
    project.write("config.yaml", text.encode(encoding))
    assert resolved(project) == clean


def test_overrides_reach_into_short_forms_and_may_follow_a_flag(project):
    config = resolved(
        project, "guide=AutoNormal", "--traceback", "guide.init_scale=1e-2", "fit.steps=1e3"
    )
    assert config["guide"] == {"name": "AutoNormal", "init_scale": 0.01}
    assert config["fit"]["steps"] == 1000
    assert config["output"] == str(project.out)


@pytest.mark.parametrize(
    ("override", "expected"),
    [("steps", "key=value"), ("seed.x=1", "seed is a single value"), ("seed=[1", "value of seed")],
)
def test_a_bad_override_is_refused(project, override, expected):
    assert expected in project.refusal(override)


def test_the_resolved_config_is_a_config(project):
    printed = project.succeeds("config", "data.columns.x=[x, y]", "data.values.top=[.inf]").out
    project.write("config.yaml", printed)
    assert project.succeeds("config").out == printed
    assert yaml.safe_load(printed)["data"]["values"] == {"top": [float("inf")]}


def test_the_schema_has_every_key_and_the_short_forms(project):
    schema = json.loads(project.main("schema").out)
    assert schema["required"] == ["model"]
    assert schema["properties"].keys() >= resolved(project).keys()
    kinds = [form["type"] for form in schema["$defs"]["Component"]["anyOf"]]
    assert kinds == ["string", "object"]


def test_a_missing_config_is_named(project):
    project.config.unlink()
    assert "config.yaml: No such file" in project.refusal()
