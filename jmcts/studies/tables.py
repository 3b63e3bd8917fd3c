"""Formatting a study's measurements as tables."""

from collections.abc import Sequence
from typing import NamedTuple

from jmcts.studies.experiments import Label, Measurement, group_by_label
from jmcts.studies.intervals import Interval


class Table(NamedTuple):
    """A table of formatted text.

    Attributes:
        title: The label that all its rows share.
        headings: The column names.
        rows: One cell for each heading, for each experiment.
    """

    title: str
    headings: list[str]
    rows: list[list[str]]


def build_tables(measurements: Sequence[Measurement]) -> list[Table]:
    """Builds one table for each value of the first label.

    Args:
        measurements: At least one measurement. All have the same first label.

    Returns:
        The tables. A metric that an experiment lacks is an empty cell.
    """
    title_label = next(iter(measurements[0].labels))
    tables = []
    for title_value, group in group_by_label(measurements, title_label).items():
        records = [measurement.get_columns() for measurement in group]
        names = list(dict.fromkeys(name for record in records for name in record))
        names.remove(title_label)
        headings = [name.replace("_", " ") for name in names]
        rows = [[_format_cell(record.get(name, "")) for name in names] for record in records]
        tables.append(Table(f"{title_label}: {title_value}", headings, rows))
    return tables


def format_markdown(tables: Sequence[Table]) -> str:
    """Formats tables as a Markdown document.

    Args:
        tables: The tables.

    Returns:
        One section for each table.
    """
    sections = []
    for table in tables:
        rows = [table.headings, ["---"] * len(table.headings), *table.rows]
        lines = [f"| {' | '.join(row)} |\n" for row in rows]
        sections.append(f"## {table.title}\n\n{''.join(lines)}")
    return "\n".join(sections)


def _format_cell(value: Label | Interval) -> str:
    if not isinstance(value, dict):
        return str(value)
    magnitude = max(abs(value["low"]), abs(value["high"]))
    if magnitude >= 100:
        decimals = 0
    elif magnitude >= 10:
        decimals = 1
    elif magnitude > 1.01:  # A proportion keeps three decimals, even if its bound rounds above 1.
        decimals = 2
    else:
        decimals = 3
    spec = f",.{decimals}f"
    return f"{value['mean']:{spec}} [{value['low']:{spec}}, {value['high']:{spec}}]"
