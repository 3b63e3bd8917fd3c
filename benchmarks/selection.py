"""Selects cases by name, for `--cases`."""

import re
from collections.abc import Sequence
from typing import Protocol, TypeVar


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_CaseT = TypeVar("_CaseT", bound=_Named)


class CaseSelectionError(ValueError):
    """A pattern is no regular expression, or matches no case."""


def select_cases(cases: Sequence[_CaseT], pattern: str) -> list[_CaseT]:
    """Returns the cases whose names contain a match of the regular expression `pattern`.

    Raises:
        CaseSelectionError: If there is none, or `pattern` is invalid.
    """
    try:
        selected_cases = [case for case in cases if re.search(pattern, case.name)]
    except re.error as error:
        raise CaseSelectionError(f"pattern {pattern!r} is invalid: {error}") from None
    if not selected_cases:
        names = ", ".join(case.name for case in cases)
        raise CaseSelectionError(f"pattern {pattern!r} matches none of the cases: {names}")
    return selected_cases
