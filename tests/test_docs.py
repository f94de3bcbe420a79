import doctest
import json
import os
import re
from importlib import import_module
from pathlib import Path

import matplotlib
import pytest

import jaxscvi
from jaxscvi import core

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("jaxscvi/**/*.py"))
    if ">>>" in path.read_text()
]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_code_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


def run_examples(test):
    assert doctest.DocTestRunner().run(test, clear_globs=False).failed == 0


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_examples_in_docstrings_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = doctest.DocTestParser().get_doctest(core.__doc__, {}, "core", None, 0)
    if name.startswith("jaxscvi.core"):
        run_examples(start)
    module = import_module(name)
    owners = [x for x in vars(module).values() if getattr(x, "__module__", None) == name]
    texts = [text for x in (module, *owners) if ">>>" in (text := x.__doc__ or "")]
    assert texts
    for text in texts:
        run_examples(doctest.DocTestParser().get_doctest(text, start.globs, name, None, 0))


def test_every_model_has_an_example():
    for kind in (*jaxscvi.model.BY_KIND.values(), jaxscvi.external.SOLO):
        assert kind.__module__ in WITH_EXAMPLES


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.skipif("JAXSCVI_DATA" not in os.environ, reason="Slow. Set JAXSCVI_DATA to run it.")
@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_notebooks_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    cells = json.loads(path.read_text())["cells"]
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), {})
