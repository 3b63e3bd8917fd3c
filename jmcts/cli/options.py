"""Annotations for options that default to None, and option names in error messages."""

import contextlib
import typing
from collections.abc import Iterator
from pathlib import Path
from types import NoneType
from typing import Annotated, Literal

import tyro


def describe_optional(value_type: object, *, description: str | None = None) -> object:
    """Describes an option whose default is None, which `--help` would print as value and default.

    Args:
        value_type: The type of the option's value: a class, a `Literal`, or a union of them.
        description: The help text. Defaults to the docstring of the parameter or field.

    Returns:
        Metadata for `typing.Annotated`.
    """
    return tyro.conf.arg(
        metavar=_format_metavar(value_type), help=description, help_behavior_hint=""
    )


@contextlib.contextmanager
def use_option_names(**option_by_parameter: str) -> Iterator[None]:
    """Rewrites the library's error about a parameter to name the option that the user typed.

    Args:
        **option_by_parameter: For example `target="--points"`.

    Raises:
        ValueError: The error raised inside the `with` block, with its first word replaced.
    """
    try:
        yield
    except ValueError as error:
        parameter, _, requirement = str(error).partition(" ")
        if parameter not in option_by_parameter:
            raise
        raise ValueError(f"{option_by_parameter[parameter]} {requirement}") from error


def _format_metavar(value_type: object) -> str:
    if value_type is bool:
        return "{True,False}"
    if isinstance(value_type, type):
        return value_type.__name__.upper()
    members = typing.get_args(value_type)
    if typing.get_origin(value_type) is Literal:
        return f"{{{','.join(map(str, members))}}}"
    return "|".join(_format_metavar(member) for member in members if member is not NoneType)


OptionalInt = Annotated[int | None, describe_optional(int)]
OptionalFloat = Annotated[float | None, describe_optional(float)]
OptionalPath = Annotated[Path | None, describe_optional(Path)]
