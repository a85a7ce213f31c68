"""The package as a whole: its layers, its import, and the code in its documentation."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pyro.infer.autoguide
import pytest

import pyro_devguide as dg

ROOT = Path(__file__).parents[1]
LAYERS = ["runner", "fitting", "svi", "parallel", "elbo", "guides", "capture", "ops", "placement"]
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


@pytest.mark.parametrize("module", ["calls.py", "errors.py"])
def test_shared_modules_import_no_layer(module):
    assert [m for m in imports(ROOT / "pyro_devguide" / module) if m.startswith("pyro")] == []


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


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # Torch 2.11 says so regardless.
@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippets"}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)
    assert "dg" in namespace or "pyro" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
