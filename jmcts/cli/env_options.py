"""The options that select and configure an env."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import tyro

from jmcts import Env, envs
from jmcts.cli.options import (
    OptionalFloat,
    OptionalInt,
    OptionalPath,
    use_option_names,
)
from jmcts.cli.user_modules import import_object
from jmcts.core.env import CheckedEnv

_BUILT_IN_ENVS: dict[str, Callable[..., Env]] = {
    "bandit": envs.Bandit,
    "cartpole": envs.CartPole,
    "connect-four": envs.ConnectFour,
    "gridworld": envs.GridWorld,
    "pig": envs.Pig,
    "tic-tac-toe": envs.TicTacToe,
}
_ADAPTERS: dict[str, Callable[[str], Env]] = {"pgx": envs.from_pgx, "gymnax": envs.from_gymnax}
# For each option, the env that it applies to and that env's constructor parameter.
_ENV_PARAMETERS = {
    "map": ("gridworld", "layout"),
    "slip": ("gridworld", "slip"),
    "players": ("pig", "num_players"),
    "points": ("pig", "target"),
}
_ENV_CHOICES = f"{', '.join(_BUILT_IN_ENVS)}, pgx:GAME, gymnax:TASK, or your own as MODULE:CLASS"
_MAX_MAP_BYTES = 2**23


@dataclasses.dataclass(frozen=True)
class EnvOptions:
    """The environment."""

    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV", help=_ENV_CHOICES)]
    map: OptionalPath = None
    """gridworld: a text map of S (start), G (goal), X (trap), # (wall) and . (free)."""
    slip: OptionalFloat = None
    """gridworld: the probability of slipping to each side (0.1)."""
    players: OptionalInt = None
    """pig: the number of players (2)."""
    points: OptionalInt = None
    """pig: the winning score (100)."""

    def build_env(self) -> Env:
        """Builds the env that the options describe.

        Returns:
            A built-in env, an adapted one, or the one in the user's module.

        Raises:
            ValueError: If the name is unknown, or an option is invalid or applies to another env.
            ImportError: If the user's module or an adapter's package cannot be imported.
            OSError: If the map file cannot be read.
        """
        name = self._resolve_name()
        arguments: dict[str, object] = {}
        for option, (env_name, parameter) in _ENV_PARAMETERS.items():
            value = getattr(self, option)
            if value is None:
                continue
            if env_name != name:
                raise ValueError(f"--{option} applies to {env_name}, not to {name}")
            arguments[parameter] = value
        if self.map is not None:
            arguments["layout"] = _read_map(self.map)
        if name in _BUILT_IN_ENVS:
            options = {
                parameter: f"--{option}" for option, (_, parameter) in _ENV_PARAMETERS.items()
            }
            with use_option_names(**options):
                return _BUILT_IN_ENVS[name](**arguments)
        source, _, member = name.partition(":")
        if source in _ADAPTERS:
            return _ADAPTERS[source](member)
        return _import_env(name)

    def _resolve_name(self) -> str:
        """Returns `env`, with a built-in name in its canonical spelling."""
        if ":" in self.env:
            return self.env
        for name in _BUILT_IN_ENVS:
            if _normalize_name(name) == _normalize_name(self.env):
                return name
        raise ValueError(f"unknown env {self.env!r}, expected {_ENV_CHOICES}")


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _read_map(path: Path) -> str:
    if path.stat().st_size > _MAX_MAP_BYTES:
        raise ValueError(f"{path} exceeds the limit of {_MAX_MAP_BYTES:,} bytes")
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _import_env(reference: str) -> Env:
    """Returns the env from a class, a factory function or an instance in a user's module."""
    attribute = import_object("ENV", reference)
    is_factory = isinstance(attribute, type) or not hasattr(attribute, "step")
    return CheckedEnv(attribute() if is_factory else attribute).env
