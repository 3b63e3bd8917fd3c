import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcts import Step, envs
from tests.games import make_corridor

pytestmark = pytest.mark.compile_bound

STATE = {"position": np.int32(0)}
ONE = np.ones(1, np.float32)


def make_corridor_returning(method, output):
    return make_corridor(**{method: lambda *args: output})


def make_corridor_storing(field_name, make_value):
    return make_corridor(
        init=lambda self, key: {**STATE, field_name: make_value(key)},
        step=lambda self, key, state, action: Step(state, ONE, 1),
    )


@pytest.mark.parametrize(
    ("method", "output", "error_type", "message"),
    [
        ("step", Step(STATE, 1.0, 1), ValueError, r"reward has shape \(\), expected \(1,\)"),
        ("step", Step(STATE, ONE, ONE), ValueError, r"discount has shape \(1,\), expected \(\)"),
        (
            "step",
            Step({"position": 0.5}, ONE, 1),
            TypeError,
            r"\['position'\] has dtype float32, expected int32",
        ),
        (
            "step",
            Step({"position": ONE}, ONE, 1),
            ValueError,
            r"\['position'\] has shape \(1,\), expected \(\)",
        ),
        ("step", Step((0,), ONE, 1), TypeError, "state has the structure .* expected .*position"),
        ("step", (STATE, ONE, 1), TypeError, "is a tuple, which lacks state, reward, discount"),
        ("legal_actions", np.ones(2), TypeError, "legal_actions has dtype float32, expected bool"),
        ("legal_actions", np.ones(3, bool), ValueError, r"has shape \(3,\), expected \(2,\)"),
        ("player", 0.0, TypeError, "player has dtype float32, expected an integer"),
        ("is_terminal", None, TypeError, "is_terminal is a NoneType"),
    ],
)
def test_output_of_the_wrong_type_or_shape_is_reported(method, output, error_type, message):
    with pytest.raises(error_type, match=message):
        envs.check_env(make_corridor_returning(method, output))


@pytest.mark.parametrize(
    ("method", "output", "message"),
    [
        ("step", Step(STATE, ONE, -1), "needs no negative discount"),
        ("step", Step(STATE, ONE * np.nan, 1), "reward is not finite"),
        ("legal_actions", np.zeros(2, bool), "not terminal has no legal action"),
        ("player", 1, "player is outside 0 to 0"),
    ],
)
def test_invalid_value_is_reported(method, output, message):
    with pytest.raises(ValueError, match=message):
        envs.check_env(make_corridor_returning(method, output))


def test_error_gives_the_number_of_moves_before_the_violation():
    env = make_corridor(observe=lambda self, state: 1 / (state["position"] - 2))
    with pytest.raises(ValueError, match=r"env\.observe is not finite, after 2 random moves"):
        envs.check_env(env)


@pytest.mark.parametrize(
    "convert_key", [lambda key: key, jax.random.key_data], ids=["typed", "raw"]
)
def test_key_in_the_state_is_reported(convert_key):
    with pytest.raises(ValueError, match=r"state\['words'\] is a PRNG key"):
        envs.check_env(make_corridor_storing("words", convert_key))


def test_constant_pair_of_words_is_a_key_only_if_its_name_says_so():
    envs.check_env(make_corridor_storing("bitboard", lambda key: jnp.zeros(2, jnp.uint32)))
    with pytest.raises(ValueError, match=r"state\['rng'\] is a PRNG key"):
        envs.check_env(make_corridor_storing("rng", lambda key: jnp.zeros(2, jnp.uint32)))


def test_return_above_max_return_is_reported():
    envs.check_env(make_corridor(max_return=3))
    with pytest.raises(ValueError, match=r"exceeds env\.max_return"):
        envs.check_env(make_corridor(max_return=2))
