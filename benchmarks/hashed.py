"""A nearly free model, so that the tree is the whole cost: a state is a hash of its path."""

from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

import jmcts
from benchmarks.programs import SearchOutputs, read_policy_output, run_jmcts
from jmcts import mctx_compat

NUM_OUTCOMES = 4


class HashedState(NamedTuple):
    """A state of `HashedGame`."""

    path_hash: Array  # [] uint32
    player: Array  # []


@jmcts.part
class HashedGame:
    """An endless two-player game. Logits are uniform within `sharpness` of 0."""

    num_actions: int = jmcts.static()
    sharpness: float = 1.0

    num_players = 2

    def hash_child(self, path_hash: Array, action: Array) -> Array:
        """Returns the hash of the path extended by `action`. Both may have a batch axis."""
        return _mix_bits(path_hash * 31 + action.astype(jnp.uint32) + 1)

    def predict(self, params: None, path_hash: Array) -> tuple[Array, Array]:
        """The network: returns logits [..., A] and a value [...]."""
        actions = jnp.arange(1, self.num_actions + 1, dtype=jnp.uint32)
        logits = self.sharpness * _scale_to_signed_unit(_mix_bits(path_hash[..., None] + actions))
        return logits, _scale_to_signed_unit(_mix_bits(path_hash ^ 0x5BD1E995))

    def init(self, key: Array) -> HashedState:
        return HashedState(jnp.uint32(0), jnp.int32(0))

    def step(self, key: Array, state: HashedState, action: Array) -> jmcts.Step:
        next_state = HashedState(self.hash_child(state.path_hash, action), 1 - state.player)
        return jmcts.Step(next_state, jnp.zeros(2), jnp.ones(()))

    def legal_actions(self, state: HashedState) -> Array:
        return jnp.ones(self.num_actions, bool)

    def player(self, state: HashedState) -> Array:
        return state.player

    def is_terminal(self, state: HashedState) -> Array:
        return jnp.bool_(False)

    def observe(self, state: HashedState) -> Array:
        return state.path_hash


@jmcts.part
class StochasticHashedGame(HashedGame):
    """Each action has `NUM_OUTCOMES` equally likely outcomes."""

    def step(self, key: Array, state: HashedState, action: Array) -> jmcts.Step:
        outcome = jmcts.Stream.of(key).bits() >> 30
        return super().step(key, state, NUM_OUTCOMES * action + outcome)


@jmcts.part
class MultiplayerHashedGame(HashedGame):
    """The players move in turn, and the others share the negative of the current one's value."""

    num_players: int = jmcts.static(default=4)

    def step(self, key: Array, state: HashedState, action: Array) -> jmcts.Step:
        next_player = (state.player + 1) % self.num_players
        next_state = HashedState(self.hash_child(state.path_hash, action), next_player)
        return jmcts.Step(next_state, jnp.zeros(self.num_players), jnp.ones(()))

    def predict(self, params: None, path_hash: Array) -> tuple[Array, Array]:
        logits, value = super().predict(params, path_hash)
        opponent_count = self.num_players - 1
        return logits, value * jnp.array([opponent_count] + [-1] * opponent_count) / opponent_count


def create_root_states(root_hashes: Array) -> HashedState:
    """Returns a batch of states in which player 0 is to move."""
    return HashedState(root_hashes, jnp.zeros(len(root_hashes), jnp.int32))


def run_mcts(
    rule: jmcts.Rule, num_simulations: int, game: HashedGame, key: Array, root_hashes: Array
) -> SearchOutputs:
    """Searches from each of `root_hashes` [B] with `MCTS`."""
    evaluator = jmcts.Network(game.predict)
    mcts = jmcts.MCTS(game, rule=rule, evaluator=evaluator, num_simulations=num_simulations)
    return run_jmcts(mcts, key, create_root_states(root_hashes))


def run_mctx_policy(
    mctx: ModuleType,
    policy_name: str,
    num_simulations: int,
    game: HashedGame,
    key: Array,
    root_hashes: Array,
    options: Mapping[str, float] | None = None,
) -> SearchOutputs:
    """Runs the search of `run_mcts` with a policy of `mctx`, which may be `mctx_compat`."""

    def recurrent_fn(
        params: None, key: Array, actions: Array, hashes: Array
    ) -> tuple[mctx_compat.RecurrentFnOutput, Array]:
        child_hashes = game.hash_child(hashes, actions)
        logits, values = game.predict(params, child_hashes)
        zeros = jnp.zeros_like(values)
        output = mctx.RecurrentFnOutput(
            reward=zeros, discount=zeros - 1, prior_logits=logits, value=values
        )
        return output, child_hashes

    policy = getattr(mctx, policy_name)
    root = _create_root(mctx, game, root_hashes)
    output = policy(None, key, root, recurrent_fn, num_simulations, **(options or {}))
    return read_policy_output(output)


def run_stochastic_policy(
    mctx: ModuleType, num_simulations: int, game: HashedGame, key: Array, root_hashes: Array
) -> SearchOutputs:
    """Runs the stochastic MuZero policy of `mctx`, with `NUM_OUTCOMES` outcomes an action."""

    def decision_recurrent_fn(
        params: None, key: Array, actions: Array, hashes: Array
    ) -> tuple[mctx_compat.DecisionRecurrentFnOutput, Array]:
        afterstates = game.hash_child(hashes, actions)
        logits, values = HashedGame(NUM_OUTCOMES).predict(params, afterstates)
        output = mctx.DecisionRecurrentFnOutput(chance_logits=logits, afterstate_value=values)
        return output, afterstates

    def chance_recurrent_fn(
        params: None, key: Array, outcomes: Array, afterstates: Array
    ) -> tuple[mctx_compat.ChanceRecurrentFnOutput, Array]:
        hashes = game.hash_child(afterstates, outcomes)
        logits, values = game.predict(params, hashes)
        zeros = jnp.zeros_like(values)
        output = mctx.ChanceRecurrentFnOutput(
            action_logits=logits, value=values, reward=zeros, discount=zeros - 1
        )
        return output, hashes

    root = _create_root(mctx, game, root_hashes)
    output = mctx.stochastic_muzero_policy(
        None, key, root, decision_recurrent_fn, chance_recurrent_fn, num_simulations
    )
    return read_policy_output(output)


def _create_root(mctx: ModuleType, game: HashedGame, hashes: Array) -> mctx_compat.RootFnOutput:
    logits, values = game.predict(None, hashes)
    return mctx.RootFnOutput(prior_logits=logits, value=values, embedding=hashes)


def _mix_bits(bits: Array) -> Array:
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _scale_to_signed_unit(bits: Array) -> Array:
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) / 2**23 - 1
