"""Imports point one way."""

import ast

from tests.support.sandbox import CHECKOUT

LAYERS = {"__main__": 4, "cli": 3, "pytest_plugin": 3, "pytest_support": 3, "supervise": 2}
LAYERS |= dict.fromkeys(("reap", "nodes", "tracker", "who", "doctor", "__init__"), 1)
# JobTracker.record_pid(guard=True) has to start one.
EXCEPTIONS = {("tracker", "jobtrack.supervise.launch")}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jobtrack"):
            yield from [node.module] if "." in node.module else (f"jobtrack.{name.name}" for name in node.names)


def test_no_module_imports_from_a_layer_above_it():
    upwards = {
        (part, imported)
        for path in (CHECKOUT / "jobtrack").rglob("*.py")
        for part in [path.relative_to(CHECKOUT / "jobtrack").with_suffix("").parts[0]]
        for imported in imports_of(path)
        if LAYERS.get(imported.split(".")[1], 0) > LAYERS.get(part, 0)
    }
    assert upwards == EXCEPTIONS
