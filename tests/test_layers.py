"""The dependences between packages."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "fusion"
LAYERS = [
    "hlo",
    "target",
    "region",
    "passes",
    "match",
    "schedule",
    "kernel",
    "plan",
    "emit",
    "compat",
    "runtime",
    "verify",
    "bench",
    "inputs",
    "report",
    "jax_api",
    "cli",
]
PRIVATE_NAMES = {
    "jax_internals.py": r"jax\._src",
    "jaxlib_internals.py": r"jaxlib",
    "triton_internals.py": r"triton\.(_C|backends|compiler|runtime)",
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_package_imports_only_earlier_ones():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    for position, layer in enumerate(LAYERS):
        for file in (PACKAGE / layer).rglob("*.py"):
            ours = {name.split(".")[1] for name in imports(file) if name.startswith("fusion.")}
            assert ours <= set(LAYERS[: position + 1]), file


def test_no_modules_import_one_another_in_a_circle():
    """Imports inside functions and those for type checkers count too."""
    files = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in PACKAGE.rglob("*.py")}
    files = {module.removesuffix(".__init__"): file for module, file in files.items()}
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imports(file)}
        for module, file in files.items()
    }
    assert "fusion.hlo.ir" in graph["fusion.hlo.rewriting"]
    assert set(files) <= set(graphlib.TopologicalSorter(graph).static_order())  # which raises at a circle


def test_private_names_of_a_library_live_in_one_module():
    for file in PACKAGE.rglob("*.py"):
        for home, pattern in PRIVATE_NAMES.items():
            assert file == PACKAGE / "compat" / home or not any(re.match(pattern, name) for name in imports(file)), file


def test_everything_down_to_emitted_source_runs_without_jax_and_triton():
    script = """
import runpy, sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "triton"]))
runpy.run_module("fusion", run_name="__main__")
"""
    for command in ("explain", "rewrite", "emit"):
        arguments = [sys.executable, "-c", script, command, "hlo_fixtures/softmax.hlo"]
        assert "softmax" in subprocess.check_output(arguments, cwd=ROOT, text=True)
