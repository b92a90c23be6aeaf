"""The source keeps to the table at the end of docs/how-it-works.md."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
FILES = {
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "src/tidegate").rglob("*.py")
}
TABLE = (ROOT / "docs/how-it-works.md").read_text().partition("## The source")[2]
PLACES = [
    (name, depth) for depth, row in enumerate(TABLE.splitlines()) for name in re.findall(r"`(\w+(?:/|\.py))`", row)
]
PURE = {"bisect", "collections", "dataclasses", "enum", "functools", "heapq", "itertools", "math", "operator", "typing"}


def place(module):
    path = FILES[module].relative_to(ROOT / "src/tidegate")
    return path.parts[0] + "/" * (len(path.parts) > 1)


def imported(node, package):
    """Every module that running the code can import, in functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = resolve_name("." * node.level + (node.module or ""), package)
        yield from (name if (name := f"{base}.{alias.name}") in FILES else base for alias in node.names)
    for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if for_types else ast.iter_child_nodes(node):
        yield from imported(child, package)


IMPORTS = {
    module: set(imported(ast.parse(path.read_text()), ".".join(path.parent.relative_to(ROOT / "src").parts)))
    for module, path in FILES.items()
}
OWN_IMPORTS = {module: names & FILES.keys() for module, names in IMPORTS.items()}


def test_the_table_places_every_module_once():
    assert sorted(name for name, _ in PLACES) == sorted(set(map(place, FILES)))


def test_imports_point_down():
    depth = dict(PLACES)
    pairs = [(module, other) for module, others in OWN_IMPORTS.items() for other in others]
    assert [(module, other) for module, other in pairs if depth[place(other)] < depth[place(module)]] == []


def test_no_imports_form_a_circle():
    assert set(TopologicalSorter(OWN_IMPORTS).static_order()) == FILES.keys()


def test_the_policy_imports_no_io_lock_clock_or_randomness():
    names = set().union(*(names for module, names in IMPORTS.items() if place(module) == "policy/"))
    assert {name.partition(".")[0] for name in names - FILES.keys()} <= PURE
    assert {place(name) for name in names & FILES.keys()} <= {"policy/", "errors.py", "patterns.py"}


def test_imports_in_functions_count_and_those_for_types_do_not():
    code = "if TYPE_CHECKING:\n from ..engine import Engine\ndef late():\n from .. import gate\n import time"
    assert set(imported(ast.parse(code), "tidegate.policy")) == {"tidegate.gate", "time"}
