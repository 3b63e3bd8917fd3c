"""Built-in envs, adapters for pgx and gymnax, and `check_env` for a user's env.

In all of these envs, a step from a terminal state keeps the state and has a reward of 0. An illegal
or out-of-range action ends the episode with a reward of NaN, which no legal action can have.
"""

from jmcts.envs.bandit import Bandit
from jmcts.envs.cart_pole import CartPole
from jmcts.envs.check import check_env
from jmcts.envs.connect_four import ConnectFour
from jmcts.envs.grid_world import GridWorld
from jmcts.envs.gymnax_tasks import from_gymnax
from jmcts.envs.pgx_games import from_pgx
from jmcts.envs.pig import Pig
from jmcts.envs.tic_tac_toe import TicTacToe

__all__ = [
    "Bandit",
    "CartPole",
    "ConnectFour",
    "GridWorld",
    "Pig",
    "TicTacToe",
    "check_env",
    "from_gymnax",
    "from_pgx",
]
