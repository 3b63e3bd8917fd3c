"""Imports the objects that options name as `MODULE:NAME`. No stored file ever names one."""

import functools
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Annotated

import tyro

from jmcts import Env
from jmcts.utils.pytrees import PyTree

OptionalReference = Annotated[
    str | None, tyro.conf.arg(metavar="MODULE:NAME", help_behavior_hint="")
]

# The source files of the modules imported so far, for locating an error in a user's code.
user_module_paths: set[str] = set()


def import_object(option: str, reference: str) -> PyTree:
    """Imports an object from a module that is installed or in the current directory.

    Args:
        option: The option's name, for the error message.
        reference: `MODULE:NAME`.

    Returns:
        The object.

    Raises:
        ValueError: If `reference` has another form, or the module has no such attribute.
        ImportError: If the module cannot be imported.
    """
    module_name, _, attribute_name = reference.partition(":")
    module_name = module_name.removesuffix(".py")
    if not module_name or not attribute_name:
        raise ValueError(f"{option} must be MODULE:NAME, got {reference!r}")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    module_spec = importlib.util.find_spec(module_name)
    if module_spec is not None and module_spec.origin is not None:
        user_module_paths.add(module_spec.origin)
    module = importlib.import_module(module_name)
    if not hasattr(module, attribute_name):
        raise ValueError(f"module {module_name} has no attribute {attribute_name!r}")
    return getattr(module, attribute_name)


def import_instance(option: str, reference: str, env: Env) -> PyTree:
    """Imports an object such as a network, and calls it if it is a class or a function.

    Args:
        option: The option's name, for the error message.
        reference: `MODULE:NAME`.
        env: The call gets those of `env`, `num_actions` and `num_players` that it has parameters
            for.

    Returns:
        The instance.

    Raises:
        ValueError: As in `import_object`, or if the call needs other arguments.
        ImportError: If the module cannot be imported.
    """
    factory = import_object(option, reference)
    if not (isinstance(factory, type | functools.partial) or inspect.isroutine(factory)):
        return factory
    signature = inspect.signature(factory)
    available = {"env": env, "num_actions": env.num_actions, "num_players": env.num_players}
    arguments = {name: value for name, value in available.items() if name in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ValueError(
            f"{option} {reference} cannot be called: {error}. Name an instance, or a function "
            f"whose only required parameters are among {', '.join(available)}"
        ) from None
    return factory(**arguments)
