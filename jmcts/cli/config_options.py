"""Options that override the fields of `training.Config`."""

import contextlib
import dataclasses
import typing
from collections.abc import Collection, Iterable
from typing import Annotated

import tyro

from jmcts.cli.options import describe_optional, use_option_names
from jmcts.training.config import Config, SettingValue

# These options take a choice of `Config`, or the user's own object.
IMPORTABLE_SETTINGS = ("network", "optimizer")


def make_config_options(class_name: str, field_names: Collection[str] | None = None) -> type:
    """Creates a group of options.

    Args:
        class_name: The name of the group's class.
        field_names: The fields of `Config` to include. Defaults to all.

    Returns:
        A dataclass whose fields default to None.
    """
    return dataclasses.make_dataclass(
        class_name,
        [
            (field.name, _create_option_type(field), None)
            for field in dataclasses.fields(Config)
            if field_names is None or field.name in field_names
        ],
    )


def get_overrides(options: object) -> dict[str, SettingValue]:
    """Reads a group of options.

    Args:
        options: An instance of a class from `make_config_options`.

    Returns:
        The options that were given, by field name.
    """
    return {name: value for name, value in vars(options).items() if value is not None}


def use_setting_names(field_names: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    """Rewrites an error about a field of `Config` to name its option.

    Args:
        field_names: The fields that were given as options.

    Returns:
        The context manager of `use_option_names`.
    """
    return use_option_names(**{name: f"--{name.replace('_', '-')}" for name in field_names})


def _create_option_type(field: dataclasses.Field) -> object:
    description = field.metadata["description"]
    if field.name not in IMPORTABLE_SETTINGS:
        return Annotated[field.type | None, describe_optional(field.type, description=description)]  # type: ignore[operator]
    option = tyro.conf.arg(
        metavar=f"{{{','.join(typing.get_args(field.type))},MODULE:NAME}}",
        help=f"A built-in {field.name}, or your own as an instance, a class or a function.",
        help_behavior_hint="",
    )
    return Annotated[str | None, option]
