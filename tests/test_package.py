"""The package as a whole: its layers, its import, and the code in its documentation."""

import ast
import configparser
import doctest
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pyro.infer.autoguide
import pytest

import pyro_devguide as dg

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pyro_devguide"
LAYERS = ["runner", "sampling", "fitting", "prediction", "mcmc", "posterior", "data", "svi"]
LAYERS += ["parallel", "elbo", "guides", "model", "capture", "ops", "placement"]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
OURS = [name for name in dg.__all__ if getattr(dg, name).__module__.startswith("pyro_devguide")]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            module = ".".join([*package, *filter(None, [node.module])])
            yield from (f"{module}.{alias.name}" for alias in node.names)


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.M | re.S)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    above = tuple(f"pyro_devguide.{name}." for name in LAYERS[: LAYERS.index(layer)])
    forbidden = (*above, "pyro.") if layer in ("capture", "ops") else above
    files = list((ROOT / "pyro_devguide" / layer).rglob("*.py"))
    assert files
    assert [(f.name, m) for f in files for m in imports(f) if f"{m}.".startswith(forbidden)] == []


@pytest.mark.parametrize(
    "module",
    [
        "calls",
        "errors",
        "files",
        "interrupts",
        "progress",
        "rng",
        "shapes",
        "threads",
        "thresholds",
        "_pyro",
    ],
)
def test_shared_modules_import_no_layer(module):
    assert [m for m in imports(PACKAGE / f"{module}.py") if m.startswith("pyro_devguide")] == []


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions, and those only for type checking, count too."""
    graph = {
        name: {m if m in MODULES else m.rpartition(".")[0] for m in imports(path)}
        for name, path in MODULES.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("pyro_devguide.capture.ir.tape") < order.index("pyro_devguide.runner.cli")


def test_pyros_private_names_are_used_in_one_file():
    shim = ast.parse((PACKAGE / "_pyro.py").read_text())
    private = {n.attr for n in ast.walk(shim) if isinstance(n, ast.Attribute) and n.attr[0] == "_"}
    found = []
    for path in set(MODULES.values()) - {PACKAGE / "_pyro.py"}:
        found += [m for m in imports(path) if m.startswith("pyro.") and "._" in m]
        attributes = (
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Attribute)
        )
        found += [(path.name, node.attr) for node in attributes if node.attr in private]
    assert private and found == []


@pytest.mark.parametrize("name", [n for n in OURS if not re.match("Jit.*[^e]_ELBO|.*Warning", n)])
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "examples"}
    exec(snippets(ROOT / "docs/api.md")[0], namespace)
    examples = doctest.DocTestParser().get_doctest(
        getattr(dg, name).__doc__, namespace, name, None, 0
    )
    failed, tried = doctest.DocTestRunner().run(examples)
    assert tried and not failed


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: pyro_devguide\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(OURS)


def test_source_files_that_the_docs_name_exist():
    pattern = rf"`((?:{'|'.join(LAYERS)}|tests|benchmarks|examples)/[\w/]+\.py)`"
    named = {path for page in PAGES for path in re.findall(pattern, page.read_text())}
    assert named
    roots = ROOT, ROOT / "pyro_devguide"
    assert [path for path in named if not any((root / path).exists() for root in roots)] == []


def test_every_autoguide_name_is_exported():
    assert set(pyro.infer.autoguide.__all__) <= set(dg.__all__)


def test_import_is_light_and_patches_nothing():
    script = """
import sys, pyro, pyro.infer.autoguide, torch
watched = [torch, torch.Tensor, pyro, pyro.infer, pyro.infer.SVI, pyro.infer.autoguide.AutoGuide]
before, loaded = [dict(vars(each)) for each in watched], set(sys.modules)
import pyro_devguide
print([k for each, old in zip(watched, before) for k in old if vars(each)[k] is not old[k]])
heavy = {"pandas", "xarray", "matplotlib", "pydantic", "yaml", "torch._dynamo", "torch._inductor"}
print(sorted(heavy & (set(sys.modules) - loaded)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == ["[]", "[]"], result.stderr


def test_a_first_fit_with_chains_waits_for_no_heavy_import():
    script = """
import sys, pyro_devguide as dg
from benchmarks.workloads import eight_schools
model, args = eight_schools()
loaded = set(sys.modules)
print(dg.fit(model, *args, refine=True).method)
heavy = {"pandas", "xarray", "matplotlib", "arviz_stats", "scipy", "sympy", "torch._dynamo"}
print(sorted(heavy & (set(sys.modules) - loaded)))
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT
    )
    assert result.stdout.split() == ["mcmc", "[]"], result.stderr


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # Torch 2.11 says so regardless.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets(p)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    namespace = {"__name__": "snippets"}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)
    assert "dg" in namespace or "pyro" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_cuda_tests_are_found_without_the_runners_dependencies(tmp_path, monkeypatch):
    for name in ("pandas", "pydantic", "matplotlib"):
        message = f"No module named {name!r}"
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError({message!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-m", "pytest", "-m", "cuda", "--collect-only", "-q"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "tests/gpu/test_results.py" in found.stdout


def test_ci_pins_the_lowest_version_of_each_requirement():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    required = re.findall(r"([\w-]+)>=([\d.]+)", setup["options"]["install_requires"])
    pins = re.findall(r"([\w-]+)==(\d+(?:\.\d+)*)", (ROOT / ".ci/lowest.txt").read_text())
    assert pins == [(name, each if "." in each else f"{each}.0") for name, each in required] != []


def test_every_module_and_class_is_described_and_no_types_name_has_two_meanings():
    types, undescribed = [], []
    for name, path in MODULES.items():
        tree = ast.parse(path.read_text())
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
        undescribed += [name for node in (tree, *classes) if not ast.get_docstring(node)]
        targets = (node.targets[0] for node in tree.body if isinstance(node, ast.Assign))
        types += [node.name for node in classes]
        types += [t.id for t in targets if re.fullmatch(r"[A-Z][a-z]\w*", getattr(t, "id", ""))]
    assert undescribed == [] and [name for name in set(types) if types.count(name) > 1] == []
