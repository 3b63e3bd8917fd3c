"""The code in the docs, the docstrings and the examples."""

import ast
import contextlib
import doctest
import importlib
import re
import runpy
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jmcts
from jmcts import mctx_compat, training

pytestmark = pytest.mark.compile_bound

ROOT = Path(__file__).parents[1]
SOURCE_PATHS = [
    path
    for directory in ("jmcts", "envs", "training")
    for path in sorted((ROOT / directory).rglob("*.py"))
    if path.resolve() == path and path.name != "__main__.py"
]
PAGE_PATHS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL_PACKAGES = {"gymnax", "mctx", "pgx", "pyspiel", "tensorboardX"}


def get_module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["jmcts", *(part for part in parts if part not in ("jmcts", "__init__"))])


@contextlib.contextmanager
def skip_without_optional_packages():
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_PACKAGES:
            raise
        pytest.skip(f"{error.name} is not installed")


@pytest.mark.parametrize(
    "path", [path for path in SOURCE_PATHS if ">>>" in path.read_text()], ids=get_module_name
)
def test_docstring_examples(path):
    module = importlib.import_module(get_module_name(path))
    runner = doctest.DebugRunner()
    with skip_without_optional_packages():
        for docstring_test in doctest.DocTestFinder().find(module):
            try:
                runner.run(docstring_test)
            except doctest.UnexpectedException as failure:
                raise failure.exc_info[1] from None
            except doctest.DocTestFailure as failure:
                pytest.fail(f"{failure.example.source} printed {failure.got}")
    assert runner.tries == len(re.findall(r"(?m)^ *>>> ", path.read_text()))


def find_code_blocks(page_path):
    """Returns a page's Python blocks, padded so that tracebacks give the page's line numbers."""
    text = page_path.read_text()
    return [
        "\n" * text.count("\n", 0, match.start(1)) + match[1]
        for match in re.finditer(r"(?ms)^```python\n(.*?)^```", text)
    ]


def check_output(value):
    """Checks a value that a code block computed. Returns whether its type has a check."""
    if isinstance(value, jmcts.Result):
        assert not np.any(value.status)
        assert (np.sum(jax.device_get(value.visits), axis=-1) > 0).all()
    elif isinstance(value, jmcts.Episodes):
        assert not np.any(value.status)
        assert np.all(value.lengths)
    elif isinstance(value, mctx_compat.PolicyOutput):
        np.testing.assert_allclose(np.sum(jax.device_get(value.action_weights), -1), 1, atol=1e-5)
    elif isinstance(value, training.TrainState):
        assert value.iteration > 0
    else:
        return False
    return True


@pytest.mark.parametrize(
    "page_path", [path for path in PAGE_PATHS if find_code_blocks(path)], ids=lambda path: path.name
)
def test_code_in_the_docs_runs_and_its_searches_succeed(page_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    num_checks = 0
    for block in find_code_blocks(page_path):
        tree = ast.parse(block)
        with skip_without_optional_packages():
            exec(compile(tree, page_path, "exec"), vars(module))
        num_checks += sum(isinstance(node, ast.Assert) for node in ast.walk(tree))
        num_checks += sum(map(check_output, vars(module).values()))
    assert num_checks > 0, "the page computes nothing that this test can check"
    assert not re.search(r"\bnan\b", capsys.readouterr().out)


def test_every_python_block_in_the_docs_is_found():
    num_fences = {
        path.name: len(re.findall(r"(?i)(?:```|~~~) *py", path.read_text())) for path in PAGE_PATHS
    }
    assert num_fences == {path.name: len(find_code_blocks(path)) for path in PAGE_PATHS}
    assert num_fences["README.md"] > 0


def test_links_in_the_docs_resolve():
    for page_path in [*PAGE_PATHS, ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page_path.read_text()):
            target_path = page_path.parent / target if target else page_path
            assert target_path.exists(), (page_path.name, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target_path.read_text().lower())
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, (page_path.name, target)


@pytest.mark.parametrize("module_name", ["jmcts", "jmcts.envs", "jmcts.training"])
def test_the_api_page_lists_every_public_name(module_name):
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert set(importlib.import_module(module_name).__all__) <= words


def check_custom_env(stdout):
    """Whoever brings the total to a multiple of 4 wins, and the total starts at 1."""
    assert "Add 3. Proven: True, value +1." in stdout
    totals = [int(total) for total in re.findall(r"\d+", stdout.splitlines()[-1])]
    assert totals[1::2] == [4, 8, 12]


def check_sweep_exploration(stdout):
    percentages = [int(percentage) for percentage in re.findall(r"(\d+)%", stdout)]
    assert len(percentages) == 5
    assert len(set(percentages)) > 1
    assert max(percentages) > 40  # A random action is the centre column in 14% of searches.


def check_adaptive_budget(stdout):
    first_count, second_count = map(int, re.findall(r"(\d+) of 64", stdout))
    assert 0 < second_count < first_count < 64


def check_value_network(stdout):
    held_out_losses = [float(loss) for loss in re.findall(r"held-out loss ([\d.]+)", stdout)]
    assert held_out_losses[-1] < held_out_losses[0]
    assert int(re.search(r"interval (\d+)%", stdout)[1]) > 50


def check_batch_norm_resnet(stdout):
    losses = [float(loss) for loss in re.findall(r"ownership loss (\S+)", stdout)]
    assert losses[-1] < 0.8 * np.log(2) < losses[0]  # log(2) is the loss of a constant 50%


def check_custom_loop(stdout):
    assert float(re.search(r"scores (\S+)", stdout)[1]) > 0.85


EXAMPLE_CHECKS = {
    "batch_norm_resnet": check_batch_norm_resnet,
    "custom_loop": check_custom_loop,
    "value_network": check_value_network,
    "custom_env": check_custom_env,
    "sweep_exploration": check_sweep_exploration,
    "adaptive_budget": check_adaptive_budget,
}


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "examples").glob("*.py")))
def test_examples_print_the_expected_output(name, capsys):
    with skip_without_optional_packages():
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    EXAMPLE_CHECKS[name](capsys.readouterr().out)
