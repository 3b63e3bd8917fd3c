"""Conventions of the source that ruff has no rule for."""

import ast
import re

import pytest

from tests.test_project import ROOT, SOURCE_PATHS


def get_decorator_names(function):
    return {ast.unparse(decorator).rpartition(".")[2] for decorator in function.decorator_list}


def find_public_definitions(parent):
    """Yields the public functions and classes of a module, and those of its public classes."""
    for node in parent.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            if "overload" not in get_decorator_names(node):
                yield node
            if isinstance(node, ast.ClassDef):
                yield from find_public_definitions(node)


def list_docstring_faults(definition):
    docstring = ast.get_docstring(definition)
    if not docstring:
        return ["no docstring"]
    # A method that implements a protocol refers to the protocol's docstring.
    if isinstance(definition, ast.ClassDef) or re.match(r"See `[\w.]+`\.", docstring):
        return []
    faults = []
    args_section = re.search(r"(?m)^Args:\n((?: .*\n?)+)", docstring)
    documented = re.findall(r"(?m)^    \**(\w+):", args_section[1]) if args_section else []
    for node in ast.iter_child_nodes(definition.args):
        if isinstance(node, ast.arg) and node.arg not in ("self", "cls", *documented):
            faults.append(f"no Args entry for {node.arg}")
    annotation = ast.unparse(definition.returns) if definition.returns else "None"
    returns_value = annotation not in ("None", "NoReturn", "Iterator[None]")
    is_property = bool(get_decorator_names(definition) & {"property", "cached_property"})
    # As in Google's style guide, a summary that starts with the word stands for the section.
    if returns_value and not is_property and not re.search(r"(?m)^(Returns|Yields)\b", docstring):
        faults.append("no Returns")
    return faults


def find_docstring_faults(module):
    for definition in find_public_definitions(module):
        if faults := list_docstring_faults(definition):
            yield definition.lineno, f"{definition.name}: {', '.join(faults)}"


def find_multiple_assignments(module):
    for node in ast.walk(module):
        if isinstance(node, ast.Assign):
            is_pairwise = all(isinstance(side, ast.Tuple) for side in (*node.targets, node.value))
            if is_pairwise or len(node.targets) > 1:
                yield node.lineno, "several assignments in one statement"


@pytest.mark.parametrize("find_faults", [find_docstring_faults, find_multiple_assignments])
def test_the_source_follows_the_convention(find_faults):
    faults = [
        f"{path.relative_to(ROOT)}:{line_number}: {message}"
        for path in SOURCE_PATHS
        for line_number, message in find_faults(ast.parse(path.read_text()))
    ]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("class Public: pass", ["Public: no docstring"]),
        ("def _private(x) -> int: pass", []),
        ("def f(x) -> int: 'Computes.'", ["f: no Args entry for x, no Returns"]),
        (r"def f(x, *, y) -> int: 'Returns.\nArgs:\n    x: X.'", ["f: no Args entry for y"]),
        ("a, b = 1, 2", ["several assignments in one statement"]),
        ("a, b = f()", []),
    ],
)
def test_the_checks_find_faults(source, expected):
    module = ast.parse(source)
    faults = [*find_docstring_faults(module), *find_multiple_assignments(module)]
    assert [message for _, message in faults] == expected
