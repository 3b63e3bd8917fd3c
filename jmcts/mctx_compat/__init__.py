"""mctx's policies on jmcts's loop: `from jmcts import mctx_compat as mctx`."""

from jmcts.mctx_compat.policies import gumbel_muzero_policy, muzero_policy, stochastic_muzero_policy
from jmcts.mctx_compat.qtransforms import (
    qtransform_by_min_max,
    qtransform_by_parent_and_siblings,
    qtransform_completed_by_mix_value,
)
from jmcts.mctx_compat.types import (
    ChanceRecurrentFn,
    ChanceRecurrentFnOutput,
    DecisionRecurrentFn,
    DecisionRecurrentFnOutput,
    GumbelMuZeroExtraData,
    LoopFn,
    PolicyOutput,
    RecurrentFn,
    RecurrentFnOutput,
    RecurrentState,
    RootFnOutput,
    Tree,
)

__all__ = [
    "ChanceRecurrentFn",
    "ChanceRecurrentFnOutput",
    "DecisionRecurrentFn",
    "DecisionRecurrentFnOutput",
    "GumbelMuZeroExtraData",
    "LoopFn",
    "PolicyOutput",
    "RecurrentFn",
    "RecurrentFnOutput",
    "RecurrentState",
    "RootFnOutput",
    "Tree",
    "gumbel_muzero_policy",
    "muzero_policy",
    "qtransform_by_min_max",
    "qtransform_by_parent_and_siblings",
    "qtransform_completed_by_mix_value",
    "stochastic_muzero_policy",
]
