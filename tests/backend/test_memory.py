"""Searches that do not fit in memory."""

import sys
from pathlib import Path

import jax
import pytest

from jmcts import MCTS, envs
from jmcts.backend import memory
from tests.games import KEY, make_corridor, play_actions, repeat_state
from tests.processes import run_in_subprocess


def test_a_search_too_large_for_any_machine_is_rejected_with_its_size():
    env = envs.ConnectFour()
    mcts = MCTS(env, num_simulations=2**24)
    states = repeat_state(play_actions(env), 4096)
    for search in mcts.search_batch, jax.vmap(mcts.search, (None, 0)):
        with pytest.raises(MemoryError, match=r"\d\d,\d{3}\.\d GB"):
            search(KEY, states)


def check_address_space_limit():
    import resource

    env = make_corridor(8)
    mcts = MCTS(env, num_simulations=2000)
    states = repeat_state(play_actions(env), 4096)
    # Compiling first starts the threads, whose stacks count towards the limit.
    count_visits = jax.jit(lambda: mcts.search_batch(KEY, states, num_simulations=9).visits.sum())
    compiled = count_visits.lower().compile()
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 3 * 10**8, resource.RLIM_INFINITY))
    with pytest.raises(MemoryError, match=r"\b\d\.\d GB"):
        mcts.search_batch(KEY, states)
    # Tracing again repeats the memory check, now under the limit.
    jax.clear_caches()
    count_visits.lower()
    assert compiled() == 4096 * 9


@pytest.mark.compile_bound
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_under_a_memory_limit_a_batch_runs_only_if_its_trees_are_unused():
    run_in_subprocess(
        check_address_space_limit, JAX_PLATFORMS="cpu", JMCTS_BACKEND="cpu", MALLOC_ARENA_MAX="1"
    )


@pytest.mark.parametrize(
    ("membership", "mount", "limits"),
    [
        ("0::/job/step", "", {"job/memory.max": 5000, "job/step/memory.max": "max"}),
        ("0::/job/step", "", {"memory.max": 7000, "job/step/memory.max": 5000}),
        ("0::/job", "", {"job/memory.max": 5000, "other/memory.max": 10}),
        (
            "3:cpu:/other\n2:blkio,memory:/job/step\n0::/",
            "",
            {
                "memory/job/memory.limit_in_bytes": 5000,
                "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
                "memory/other/memory.limit_in_bytes": 10,
            },
        ),
        (
            "2:memory:/container/job",
            "9 1 0:9 /container {root}/custom rw shared:1 - cgroup cgroup rw,memory",
            {"custom/memory.limit_in_bytes": 7000, "custom/job/memory.limit_in_bytes": 5000},
        ),
        ("0::/not/mounted", "", {"memory.max": 5000}),
    ],
    ids=["v2_parent", "v2_own", "v2_sibling", "v1_parent", "v1_mounted_subtree", "v2_host_path"],
)
def test_the_limit_is_the_minimum_over_the_cgroup_and_its_ancestors(
    tmp_path, monkeypatch, membership, mount, limits
):
    files = {"cgroup": membership, "mountinfo": mount.format(root=tmp_path), **limits}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(memory, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(memory, "_DEFAULT_MOUNT_POINT", tmp_path)
    assert memory.get_memory_limit(jax.devices("cpu")[0]) == 5000
