"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Imports a module that only one of jmcts's extras installs.

    Args:
        module_name: The module's full name.
        extra: The name of the extra that installs it.

    Returns:
        The module.

    Raises:
        ModuleNotFoundError: If the module or one of its dependencies is not installed. The message
            gives the install command.
    """
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"the optional dependency {error.name} is not installed: "
            f"run `pip install {error.name}`, or install jmcts's extra [{extra}]",
            name=error.name,
        ) from None
