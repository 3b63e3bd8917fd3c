"""The `jmcts` command.

Each subcommand is the `run_command` function of one module. tyro builds the options and `--help`
from that function's signature and docstring, so its parameter names are the option names.
"""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Sequence

import jax
import tyro

from jmcts import __version__
from jmcts.cli import jax_config
from jmcts.cli.user_modules import user_module_paths
from jmcts.utils.paths import validate_local_path

_COMMAND_MODULES = {
    "plan": "jmcts.cli.plan",
    "eval": "jmcts.cli.evaluate",
    "train": "jmcts.cli.train",
    "selfplay": "jmcts.cli.selfplay",
    "match": "jmcts.cli.match",
    "play": "jmcts.cli.play",
    "study": "jmcts.cli.study",
}
_SINGLE_DEVICE_COMMANDS = ("plan", "play")
# The messages of these errors are complete without the name of their type.
_DESCRIPTIVE_ERRORS = (ValueError, TypeError, OSError, ImportError, MemoryError)
_INTERRUPTED_EXIT_STATUS = 130


def main(args: Sequence[str] | None = None) -> int:
    """Runs one subcommand, and reports an error as one line on standard error.

    Args:
        args: The command-line arguments. If None, they are read from `sys.argv`, and the
            process-wide settings of JAX and the garbage collector are changed too.

    Returns:
        The exit status: 0 on success, 1 after an error, and 130 after Ctrl-C.

    Raises:
        SystemExit: After `--help`, if `args` cannot be parsed, or after SIGTERM.
        Exception: The original error, if the environment variable `JMCTS_TRACEBACK` is set.
    """
    if args is None:
        args = sys.argv[1:]
        jax_config.reduce_garbage_collection()
        jax_config.enable_compilation_cache()
        if not args or args[0] not in _SINGLE_DEVICE_COMMANDS:
            jax_config.create_device_per_core()
    try:
        _dispatch_command(args)
    except BrokenPipeError:
        # Python flushes standard output at exit, which would raise the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if os.environ.get("JMCTS_TRACEBACK"):
            raise
        print(f"jmcts: {_format_error(error)}", file=sys.stderr, flush=True)
        if jax.distributed.is_initialized():
            os._exit(1)  # A normal exit would wait minutes for a process that has died.
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED_EXIT_STATUS
    return 0


def _dispatch_command(args: Sequence[str]) -> None:
    """Parses `args` and calls the subcommand that they name."""
    if args and args[0] == "--version":
        print(f"jmcts {__version__}")
        return
    _reject_urls(args)
    # Only the requested subcommand is imported, because the training libraries load slowly.
    names = [args[0]] if args and args[0] in _COMMAND_MODULES else list(_COMMAND_MODULES)
    tyro.extras.subcommand_cli_from_dict(
        {name: importlib.import_module(_COMMAND_MODULES[name]).run_command for name in names},
        prog="jmcts",
        description="Monte Carlo tree search in JAX. `jmcts --version` prints the version.",
        args=args,
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff),
    )


def _reject_urls(args: Sequence[str]) -> None:
    """Rejects a URL wherever a command takes a path. No other kind of argument looks like one."""
    name = "each file and directory"
    for argument in args:
        if option_match := re.fullmatch(r"(--[\w-]+)=?(.*)", argument):
            name, argument = option_match.groups()
        if "://" in argument:
            validate_local_path(name, argument)
        if argument:
            name = "each file and directory"


def _format_error(error: Exception) -> str:
    """Returns the message, prefixed by the innermost traceback line in a user's module."""
    message = str(error)
    if not isinstance(error, _DESCRIPTIVE_ERRORS):
        message = f"{type(error).__name__}: {message}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename in user_module_paths:
            return f"{frame.filename}, line {frame.lineno}: {message}"
    return message
