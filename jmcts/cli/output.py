"""Terminal output. Text from the user is never interpreted as markup or as control codes."""

from collections.abc import Iterable, Sequence

import jax
from rich import box, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from jmcts import Env
from jmcts.core.env import State

NON_FINITE_MESSAGE = "the search encountered NaN or infinity in a value, reward or logit"


def render_state(env: Env, state: State) -> str:
    """Formats a state as text.

    Args:
        env: An env, which may have `render`.
        state: One state of `env`.

    Returns:
        `env.render(state)`, or `str(state)` if there is no such method.
    """
    return getattr(env, "render", str)(state)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table on standard output.

    Args:
        headings: The column names. The first column is left-aligned, and the rest right-aligned.
        rows: The cells of each row. Unprintable characters are removed.
    """
    columns = [Column(heading, justify="right") for heading in headings[1:]]
    table = Table(Column(headings[0], overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text("".join(filter(str.isprintable, cell))) for cell in row))
    Console().print(table)


def make_progress_bar() -> progress.Progress:
    """Returns a progress bar on standard error, which only process 0 displays."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
        disable=jax.process_index() > 0,
    )
