"""The examples in docstrings and in the manual give the results that they state."""

import doctest
import importlib
import inspect
import io
import pkgutil
import re
import runpy
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import maxmorph as mm

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC_MODULES = ["", ".features", ".metrics", ".ndimage", ".onnx", ".torch"]
# A comment after print(...) states the output, unless it begins with a word in lower case.
STATED_OUTPUT = re.compile(r"print\(.*\)  # ([^a-z].*)")
NUMBER = re.compile(r"(\d+\.\d+)")


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(mm.__path__, "maxmorph.")]
    modules = [importlib.import_module(name) for name in names if not name.endswith("__main__")]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)


def get_public_callables(module):
    for name in module.__all__:
        if callable(value := getattr(module, name)):
            yield name, value


@pytest.mark.parametrize("suffix", PUBLIC_MODULES)
def test_docstrings_name_every_parameter(suffix):
    undocumented = {}
    for name, value in get_public_callables(importlib.import_module("maxmorph" + suffix)):
        text = inspect.getdoc(value) or ""
        sections = re.split(
            r"^(?:Parameters|Attributes)\n-+$", text, maxsplit=1, flags=re.MULTILINE
        )
        documented = set(re.findall(r"\w+", "".join(sections[1:])))
        if (missing := set(inspect.signature(value).parameters) - documented) or not text:
            undocumented[name] = sorted(missing)
    assert not undocumented


def test_api_page_lists_every_public_name():
    listed = set(re.findall(r"`mm\.(\w+)", (ROOT / "docs" / "api.md").read_text()))
    assert listed == set(mm.__all__)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            if not target.exists() or (anchor and anchor not in get_anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def read_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def assert_output_matches(actual, stated):
    """Compare text exactly, and decimal numbers to one unit of the last stated digit."""
    actual_parts, stated_parts = NUMBER.split(actual), NUMBER.split(stated)
    assert actual_parts[::2] == stated_parts[::2]
    for value, digits in zip(actual_parts[1::2], stated_parts[1::2], strict=True):
        tolerance = 10.0 ** -len(digits.partition(".")[2])
        assert float(value) == pytest.approx(float(digits), abs=tolerance)


@pytest.fixture
def _shorten_fits(monkeypatch):
    fit, initialize = mm.FilterNet.fit, mm.WOperator.__init__

    def initialize_small(operator, *arguments, **options):
        limits = {} if "learner" in options else {"trees": 4, "samples": 500}
        initialize(operator, *arguments, **options | limits)

    monkeypatch.setattr(mm.FilterNet, "fit", lambda *a, **k: fit(*a, **k | {"steps": 3}))
    monkeypatch.setattr(mm.WOperator, "__init__", initialize_small)
    fit_restorer = mm.Restorer.fit

    def fit_on_crops(restorer, *arguments, **options):
        crops = [np.asarray(images)[..., 200:264, 200:264] for images in arguments]
        return fit_restorer(restorer, *crops, steps=1, rng=0)

    monkeypatch.setattr(mm.Restorer, "fit", fit_on_crops)


@pytest.mark.usefixtures("_shorten_fits")
@pytest.mark.parametrize(
    "page", list(filter(read_python_blocks, PAGES)), ids=lambda page: page.name
)
def test_manual_examples_print_their_stated_output(page, photo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "photo.png", "scan.tif":
        mm.imwrite(name, photo)
    source, outputs = "".join(read_python_blocks(page)), defaultdict(io.StringIO)

    def record_print(*values):
        print(*values, file=outputs[sys._getframe(1).f_lineno])

    exec(compile(source, page.name, "exec"), {"print": record_print})
    matches = enumerate(map(STATED_OUTPUT.search, source.splitlines()), 1)
    stated = {line_number: match[1] for line_number, match in matches if match}
    for line_number, text in stated.items():
        assert_output_matches(outputs[line_number].getvalue().strip(), text)


def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo.py", str(tmp_path / "demo.png")])
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    damaged, restored = map(float, re.findall(r"([\d.]+) dB", capsys.readouterr().out))
    assert restored > damaged + 8
    assert mm.imread(tmp_path / "demo.png").shape == (400, 1200, 3)
