"""What a search returns."""

from __future__ import annotations

import enum
from typing import NamedTuple

from jax import Array

from jmcts.core.tree import Tree


class Status(enum.IntFlag):
    """The flags in `Result.status`, which is 0 if none applies.

    Attributes:
        NO_ACTION: The root is terminal or has no legal action. The action is -1 and the policy 0.
        NOT_FINITE: A value, a reward or a legal logit was NaN or infinite. The action is -1 and
            the policy NaN.
        ROLLOUT_CUT: A rollout reached `max_steps` with no bootstrap, so its tail counted as 0.
        TREE_FULL: A leaf was evaluated and backpropagated, but could not be stored.
    """

    NO_ACTION = 1
    NOT_FINITE = 2
    ROLLOUT_CUT = 4
    TREE_FULL = 8


class Proof(NamedTuple):
    """Which values of a `Result` the solver has proven exact.

    Attributes:
        solved: Whether `value` is exact, and therefore `action` optimal, shape [].
        proven: Whether each `q` is exact, shape [A].
        length: The number of moves to the end of the episode along each action's proof, or 0 if
            it is unproven, shape [A].
    """

    solved: Array
    proven: Array
    length: Array


class Result(NamedTuple):
    """The output of one search. From `search_batch`, every array has a leading batch axis.

    Attributes:
        action: The action to play, or -1 (see `Status`), shape [].
        policy: The training target, shape [A]. It is 0 for illegal actions.
        q: Each action's mean return for the current player, or 0 if it is unknown, shape [A].
        visits: The number of simulations through each action, shape [A].
        value: The root's mean return, indexed by player id, shape [P].
        status: `Status` flags, shape [].
        tree: The search tree. An ensemble's has an axis of size K.
        proof: Which values are exact, or None if the solver is off.
        members: For an ensemble, its members' results, stacked on an axis of size K and with None
            for `tree`. Otherwise None.
    """

    action: Array
    policy: Array
    q: Array
    visits: Array
    value: Array
    status: Array
    tree: Tree
    proof: Proof | None = None
    members: Result | None = None

    @property
    def disagreement(self) -> Array:
        """The fraction of an ensemble's members that would play another action, shape [].

        Raises:
            AttributeError: If this is not an ensemble's result.
        """
        if self.members is None:
            raise AttributeError("disagreement requires an Ensemble's result, but members is None")
        return (self.members.action != self.action[..., None]).mean(-1, dtype="float32")
