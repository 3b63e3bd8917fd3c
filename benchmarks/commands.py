"""Each command from start to exit, with an empty compilation cache and then with its own."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.markdown import format_rate, print_row, print_table_header

EVAL_COMMAND = "eval connect-four --positions positions.csv"
COMMANDS = (
    "plan connect-four --moves 4453",
    "plan gridworld",
    "plan pgx:othello --simulations 100",
    "play connect-four --seat 2",
    EVAL_COMMAND,
    "match connect-four uct random --games 20",
    "train tic-tac-toe --iterations 3 --out runs/{attempt}",
    "plan tic-tac-toe --run runs/0",
)


class CommandError(Exception):
    """A command's exit status was not 0. The message ends with its standard error."""


class _TimedRun(NamedTuple):
    seconds: float
    stdout: bytes


def report_commands(commands: Sequence[str] = COMMANDS, position_count: int = 4000) -> None:
    """Prints the time of each of `commands`, then the speed of `eval` on one core and on all."""
    print_table_header("Seconds from start to exit", "command", "first", "again")
    with tempfile.TemporaryDirectory() as directory:
        lines = ["moves,c1,c2,c3,c4,c5,c6,c7", *["44,0,0,0,0,0,0,0"] * position_count]
        Path(directory, "positions.csv").write_text("\n".join(lines))
        runs = [_run_python(directory, "-c", "import jax") for _ in range(2)]
        print_row("`import jax`", *(f"{run.seconds:.1f}" for run in runs))
        for command in commands:
            runs = [run_jmcts(directory, command.format(attempt=attempt)) for attempt in range(2)]
            print_row(f"`{command}`", *(f"{run.seconds:.1f}" for run in runs))

        print_table_header("`eval` on more cores", "devices", "simulations/s")
        for device_count in sorted({1, os.cpu_count() or 1}):
            command = f"{EVAL_COMMAND} --json"
            run = run_jmcts(directory, command, JAX_NUM_CPU_DEVICES=str(device_count))
            simulation_rate = json.loads(run.stdout)["simulations_per_second"]
            print_row(device_count, format_rate(simulation_rate, 1))


def run_jmcts(directory: str, command: str, **environment: str) -> _TimedRun:
    """Runs one `jmcts` command in a new process in `directory`."""
    return _run_python(directory, "-m", "jmcts", *shlex.split(command), **environment)


def _run_python(directory: str, *arguments: str, **environment: str) -> _TimedRun:
    """Runs Python in `directory`, which also holds its compilation cache."""
    environment |= {"XDG_CACHE_HOME": directory, "PYTHONPATH": str(Path(__file__).parents[1])}
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *arguments],
        input=b"",
        capture_output=True,
        check=False,
        cwd=directory,
        env=os.environ | environment,
    )
    if process.returncode:
        raise CommandError(
            f"`python {shlex.join(arguments)}` exited with status {process.returncode}:\n"
            + process.stderr.decode(errors="replace").strip()
        )
    return _TimedRun(time.perf_counter() - start_time, process.stdout)
