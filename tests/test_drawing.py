"""Drawing a search tree."""

import shutil

import jax
import pytest

from jmcts import MCTS, drawing, envs
from tests.games import KEY, RescaledGame, make_corridor, play_actions

pytestmark = pytest.mark.compile_bound

# Graphviz would interpret these as HTML and as escape sequences.
ENV = make_corridor(6, render=lambda self, state: '<b>"\\N', action_names=("<i>", "a\\"))


@pytest.fixture(scope="module")
def tree():
    search = MCTS(ENV, num_simulations=200, solver=True)
    return jax.device_get(search.search(KEY, play_actions(ENV)).tree)


@pytest.fixture(scope="module")
def graph(tree):
    return drawing.tree_graph(tree, ENV, max_nodes=9)


def test_graph_is_one_pruned_tree_with_proofs(graph):
    assert graph.source.count("shape=box") == 9
    assert graph.source.count("->") == 2 * 8
    assert "more below" in graph.source
    assert "exactly +" in graph.source


def test_rejects_a_batch_of_trees(tree):
    with pytest.raises(ValueError, match="batch of trees"):
        drawing.tree_graph(jax.tree.map(lambda leaf: leaf[None], tree), ENV)


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_text_from_the_env_is_drawn_literally(graph, tmp_path):
    drawing.save(graph, tmp_path / "tree.svg")
    assert "&lt;b&gt;&quot;\\N" in (tmp_path / "tree.svg").read_text()


def test_only_source_formats_work_without_graphviz(graph, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    drawing.save(graph, tmp_path / "tree.DOT")
    assert (tmp_path / "tree.DOT").read_text() == graph.source
    with pytest.raises(ValueError, match="requires Graphviz"):
        drawing.save(graph, tmp_path / "tree.svg")
    with pytest.raises(ValueError, match="must end in"):
        drawing.save(graph, tmp_path / "tree.txt")


def test_proofs_are_named_by_comparing_the_players():
    env = RescaledGame(envs.TicTacToe(), scale=0.5, offset=0.5)
    mcts = MCTS(env, num_simulations=200)

    def format_proofs(*actions):
        nodes = jax.device_get(mcts.search(KEY, play_actions(env, *actions)).tree.nodes)
        return {drawing.format_proof(nodes, 0, action) for action in range(9)}

    assert format_proofs(0, 1, 2, 4, 3, 5) >= {"win in 1", None}
    assert format_proofs(0, 1, 2, 4, 3, 6, 7) == {"draw in 2", None}
    assert format_proofs(0, 1, 4) == {"loss in 2", "loss in 4", None}
