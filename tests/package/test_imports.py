"""What `import maxmorph` loads, and what is public."""

import ast
import pkgutil
import subprocess
import sys
from pathlib import Path

import maxmorph as mm


def run_python(code):
    return subprocess.run(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True
    )


def test_import_loads_no_library_except_numpy():
    code = """if True:
        import sys, numpy
        before = set(sys.modules)
        import maxmorph
        new = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(*sorted(new - sys.stdlib_module_names - {"numpy"}))
    """
    assert run_python(code).stdout == "maxmorph\n"


def test_model_classes_are_imported_lazily():
    code = (
        "import sys, maxmorph as mm; mm.load('pepper');"
        "assert 'maxmorph._w_operator' not in sys.modules and not hasattr(mm, 'nothing');"
        "assert set(mm.__all__) <= set(dir(mm)); from maxmorph import *;"
        "print(WOperator.__name__, metrics.f1.__name__, features.Raw.__name__)"
    )
    assert run_python(code).stdout == "WOperator f1 Raw\n"


def test_only_documented_modules_are_public():
    names = [module.name for module in pkgutil.walk_packages(mm.__path__, "maxmorph.")]
    public = {name for name in names if "._" not in name and not name.startswith("maxmorph.cli")}
    assert public == {f"maxmorph.{x}" for x in ("features", "metrics", "ndimage", "onnx", "torch")}


def test_library_modules_do_not_use_the_root_namespace():
    """That would bypass the layers, since import-linter ignores imports of the root."""
    package = Path(mm.__file__).parent
    allowed = {"_cpu", "__version__", *(x.name for x in pkgutil.iter_modules(mm.__path__))}
    for path in set(package.rglob("*.py")) - set(package.glob("cli/**/*.py")):
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "maxmorph":
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("maxmorph", "mm"):
                names.add(node.attr)
        assert names <= allowed, path
