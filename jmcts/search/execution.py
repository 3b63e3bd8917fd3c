"""Hands a search to the backend."""

import math

import jax

from jmcts.backend.dispatch import Workload, execute
from jmcts.core.result import Result
from jmcts.search.loop import run_search
from jmcts.search.reuse import pad_tree
from jmcts.search.spec import SearchInput, SearchSpec
from jmcts.utils.pytrees import PyTree


def execute_search(
    spec: SearchSpec,
    inputs: SearchInput,
    *,
    batch_size: int | None,
    batched_spec_mask: tuple[bool, ...] | None = None,
) -> tuple[Result, PyTree]:
    """Runs `run_search` on the backend that suits the platform and the sizes.

    Args:
        spec: What the searches share.
        inputs: One root, or a batch of them.
        batch_size: The length of the first axis of `inputs`, or None for one root.
        batched_spec_mask: For each leaf of `spec`, whether it has the batch axis. By default none.

    Returns:
        The result, and the state that the rule made.

    Raises:
        MemoryError: If the search cannot fit in the device's memory.
    """
    model = spec.model
    rule = spec.rule
    tree_functions = rule.begin, rule.score_root, rule.score, rule.decide, model.sample
    batch_ndim = 0 if batch_size is None else 1
    state_sizes = [math.prod(leaf.shape[batch_ndim:]) for leaf in jax.tree.leaves(inputs.state)]
    max_depth = min(spec.reachable_depth, spec.max_depth or spec.reachable_depth)
    expected_depth = max_depth if spec.resumes else rule.expected_depth or max_depth
    workload = Workload(
        tree_code=tuple(function.code for function in tree_functions if function is not None),
        expand_code=model.expand.code,
        evaluate_code=model.evaluate.code,
        inner_axes=int(model.expands_batch),
        capacity=spec.capacity,
        num_actions=rule.score.output_shapes.size,
        state_size=max(state_sizes, default=1),
        max_depth=max_depth,
        expected_depth=min(expected_depth, max_depth),
    )
    final_capacity = spec.final_capacity

    def pad_result(outputs: tuple[Result, PyTree]) -> tuple[Result, PyTree]:
        # Rows that this search cannot fill are added last, which is free if the tree is unused.
        result, rule_state = outputs
        return result._replace(tree=pad_tree(result.tree, final_capacity)), rule_state

    return execute(
        run_search,
        workload,
        spec,
        inputs,
        batch_size=batch_size,
        finalize=pad_result,
        batched_spec_mask=batched_spec_mask,
    )
