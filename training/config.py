"""The settings of a training run, as plain values."""

import dataclasses
import math
import typing
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias, TypeVar

from jmcts.utils.validation import validate_field, validate_float, validate_int

T = TypeVar("T")
SettingValue: TypeAlias = bool | int | float | str

MAX_REPLAY_SIZE = 2**31 - 1

# The lambda return is truncated where the later steps together have this share of the weight.
_LAMBDA_TAIL_WEIGHT = 0.11


def _declare_setting(default: T, description: str, **bounds: float) -> T:
    """Returns a dataclass field with a description for `--help` and bounds for validation."""
    return dataclasses.field(
        default=default, metadata={"description": description, "bounds": bounds}
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a training run. `preset(env)` gives values that suit an env.

    Each field's declaration has its description, which `jmcts train --help` also prints.
    Integer fields must be at least 1, unless the declaration gives another minimum.

    Raises:
        TypeError: If a numeric field has the wrong type.
        ValueError: If a field is out of range or not one of its choices, or if `replay_size` is
            less than `num_games * num_moves`.
    """

    seed: int = _declare_setting(0, "Seed of all random numbers.", minimum=0)

    network: Literal["mlp", "gated-mlp", "resnet", "pooled-resnet"] = _declare_setting(
        "mlp", "Network architecture."
    )
    head: Literal["policy", "q", "value"] = _declare_setting(
        "policy", "Policy and value heads, a Q head, or only a value head."
    )
    width: int = _declare_setting(128, "Units or channels in each layer.")
    num_blocks: int = _declare_setting(2, "Residual blocks.", minimum=0)
    line_length: int = _declare_setting(
        0, "Add input features for open lines of this many stones.", minimum=0
    )
    bfloat16: bool = _declare_setting(False, "Compute in bfloat16, which suits accelerators.")
    bounded: bool = _declare_setting(False, "Every return lies between -1 and 1.")
    zero_sum: bool = _declare_setting(False, "The players' returns sum to 0.")

    rule: Literal["gumbel", "puct"] = _declare_setting("gumbel", "Search rule in self-play.")
    num_simulations: int = _declare_setting(32, "Simulations per self-play move.")
    num_workers: int = _declare_setting(1, "Pending simulations in each search, with WU-UCT.")
    num_trees: int = _declare_setting(
        1, "Trees that vote on each move, each with the whole simulation budget."
    )
    num_games: int = _declare_setting(256, "Games played in parallel.")
    num_moves: int = _declare_setting(8, "Moves per game in one iteration.")
    max_opening_moves: int = _declare_setting(
        8, "Maximum number of random moves at the start of a game.", minimum=0
    )
    max_episode_steps: int = _declare_setting(1000, "Length at which an episode is truncated.")

    target: Literal["outcome", "n-step", "lambda", "corrected-lambda", "search"] = _declare_setting(
        "lambda", "Value target."
    )
    num_target_steps: int = _declare_setting(5, "The n of the n-step target.")
    target_lambda: float = _declare_setting(
        0.7, "The lambda of the lambda targets.", minimum=0, maximum=1
    )
    policy_temperature: float = _declare_setting(
        1.0, "The policy target is the search's policy to the power of 1 / this.", above=0
    )

    replay_size: int = _declare_setting(2**16, "Capacity of the replay buffer, in positions.")
    batch_size: int = _declare_setting(512, "Positions in each update.")
    num_updates: int = _declare_setting(16, "Updates in one iteration.")
    optimizer: Literal["adam", "muon", "soap"] = _declare_setting(
        "adam", "Optimizer, unless a custom one is passed."
    )
    learning_rate: float = _declare_setting(
        2e-3, "Peak learning rate of the default optimizer; it decays linearly to 0.", above=0
    )
    weight_decay: float = _declare_setting(0.01, "Decoupled weight decay.", minimum=0)
    value_weight: float = _declare_setting(
        1.0, "Weight of the value loss relative to the policy loss.", minimum=0
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                validate_field(self, validate_int, field.name, **field.metadata["bounds"])
            elif field.type is float:
                validate_field(self, validate_float, field.name, **field.metadata["bounds"])
            else:
                choices = (False, True) if field.type is bool else typing.get_args(field.type)
                value = getattr(self, field.name)
                if value not in choices:
                    raise ValueError(f"{field.name} must be one of {choices}, got {value!r}")
        if self.replay_size < self.moves_per_iteration:
            raise ValueError(
                f"replay_size must be at least num_games * num_moves = {self.moves_per_iteration}, "
                f"the positions of one iteration, got {self.replay_size}"
            )

    @property
    def moves_per_iteration(self) -> int:
        """The number of positions that one iteration adds to the replay buffer."""
        return self.num_games * self.num_moves

    @property
    def lookahead(self) -> int:
        """The number of later moves that the value target of a position depends on."""
        if self.target == "search":
            return 0
        if self.target == "n-step":
            return min(self.num_target_steps, self.max_episode_steps)
        if self.target == "outcome" or self.target_lambda == 1:
            return self.max_episode_steps
        log_lambda = math.log(max(self.target_lambda, 0.01))
        num_steps = math.ceil(math.log(_LAMBDA_TAIL_WEIGHT) / log_lambda)
        return min(num_steps, self.max_episode_steps)


def create_config(settings: Mapping[str, SettingValue]) -> Config:
    """Creates a configuration from settings whose types are known only at run time.

    Args:
        settings: `Config` fields by name. Missing fields get the defaults of `Config`.

    Returns:
        The configuration.

    Raises:
        TypeError: If a name is not a `Config` field, or a value has the wrong type.
        ValueError: If a value is out of range.
    """
    constructor: Callable[..., Config] = Config  # validates each value's type itself
    return constructor(**settings)
