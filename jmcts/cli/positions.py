"""Reading a table of solved positions, one batch at a time."""

import csv
import decimal
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import jax
import numpy as np
from jax import Array

from jmcts import Env
from jmcts.cli.moves import IllegalMoveError, parse_moves, replay_moves
from jmcts.core.env import CheckedEnv, State

MAX_LINE_LENGTH = 100_000
_MAX_HEADER_LINE_NUMBER = 100
_DELIMITERS = ",;\t| "
# How R, pandas and databases export an empty cell.
_MISSING_SCORES = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
# The text of an empty row, or of Markdown's code fence or header rule.
_IGNORED_ROW_PATTERN = re.compile(r"|```|(:?---+:?)+")
# A spreadsheet stores moves as a float, which it writes as 4453.0 or 4.453E+03. It may drop digits
# from the latter, and it replaces the digits after the 15th by 0.
_FLOAT_PATTERN = re.compile(r"\d+\.0+|\d\.\d+e\+?(0?\d|1[0-4])", re.IGNORECASE)
_ROUNDED_MOVES_PATTERN = re.compile(r"\d([.,]\d+)?e\+?\d+|[1-9]{15}0+", re.IGNORECASE)


class Position(NamedTuple):
    """One row of the table.

    Attributes:
        line_number: Its line in the file, from 1.
        set_name: Its `set` column, in the letter case of that set's first row, or an empty string.
        actions: The action indices that lead to it from the initial state.
        scores: [A] the current player's exact score after each action; NaN where illegal.
    """

    line_number: int
    set_name: str
    actions: list[int]
    scores: list[float]


class PositionBatch(NamedTuple):
    """Consecutive rows of the table.

    Attributes:
        positions: The rows. The last batch may have fewer than B.
        states: [B, ...] their states, padded with the last one so that all batches have one size.
        outcomes: [len(positions), A] 1, 0 or -1 for a win, draw or loss; NaN where illegal.
    """

    positions: list[Position]
    states: State
    outcomes: np.ndarray


class _Header(NamedTuple):
    line_number: int
    delimiter: str
    column_names: list[str]


def read_batches(env: Env, key: Array, path: Path, batch_size: int) -> Iterator[PositionBatch]:
    """Reads the table's positions, replays them, and validates them against the env.

    Args:
        env: The env that the positions belong to.
        key: The random key for replaying the moves.
        path: The table; see `read_positions`.
        batch_size: The maximum number of positions in a batch.

    Yields:
        Batches whose `states` all have the size of the first batch.

    Raises:
        ValueError: If the table is empty or malformed, or a row contradicts the env.
    """
    remaining_positions = read_positions(env, path)
    padded_size = 0
    while positions := list(itertools.islice(remaining_positions, batch_size)):
        padded_size = padded_size or len(positions)
        games = [position.actions for position in positions]
        games += [games[-1]] * (padded_size - len(games))
        try:
            states = replay_moves(env, key, games)
        except IllegalMoveError as error:
            line_number = positions[error.game_index].line_number
            raise ValueError(f"{path}, line {line_number}: {error}") from None
        legal_masks = np.asarray(_compute_legal_masks(CheckedEnv(env), states))
        for position, legal_mask in zip(positions, legal_masks, strict=False):
            _validate_scores(path, position, legal_mask)
        yield PositionBatch(positions, states, np.sign([position.scores for position in positions]))
    if not padded_size:
        raise ValueError(f"{path} contains no positions")


def read_positions(env: Env, path: Path) -> Iterator[Position]:
    """Parses the rows of a table, without replaying their moves.

    Args:
        env: The env that the positions belong to.
        path: A UTF-8 table with the columns `moves`, `c1` to `cA`, and optionally `set`.

    Yields:
        Each non-empty row.

    Raises:
        ValueError: If the header is missing or a row is malformed.
        OSError: If the file cannot be read.
    """
    score_columns = [f"c{action + 1}" for action in range(env.num_actions)]
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = _read_lines(path, file)
        header = _find_header(path, lines, ["moves", *score_columns])
        set_name_by_key: dict[str, str] = {}
        for line_number, cells in _read_rows(path, lines, header):
            is_repeated_header = _normalize_column_names(cells) == header.column_names
            if is_repeated_header or _IGNORED_ROW_PATTERN.fullmatch("".join(cells)):
                continue
            try:
                position = _parse_row(env, line_number, cells, header.column_names, score_columns)
            except ValueError as error:
                raise ValueError(f"{path}, line {line_number}: {error}") from None
            set_key = unicodedata.normalize("NFKC", position.set_name).casefold()
            yield position._replace(set_name=set_name_by_key.setdefault(set_key, position.set_name))


@jax.jit
def _compute_legal_masks(env: Env, states: State) -> Array:
    return jax.vmap(lambda state: env.legal_actions(state) & ~env.is_terminal(state))(states)


def _validate_scores(path: Path, position: Position, legal_mask: np.ndarray) -> None:
    """Checks that exactly the legal actions have scores."""
    location = f"{path}, line {position.line_number}"
    if not legal_mask.any():
        raise ValueError(f"{location}: the game is already over")
    for action, (score, is_legal) in enumerate(zip(position.scores, legal_mask, strict=True)):
        if math.isnan(score) and is_legal:
            raise ValueError(f"{location}: c{action + 1} is empty, but is a legal move")
        if not math.isnan(score) and not is_legal:
            raise ValueError(f"{location}: c{action + 1} has a score, but is not a legal move")


def _read_lines(path: Path, file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE_LENGTH + 1):
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(f"{path} has a line over the limit of {MAX_LINE_LENGTH:,} characters")
        if "\0" in line:
            raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8")
        yield line


def _read_rows(
    path: Path, lines: Iterator[str], header: _Header
) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's first line number and stripped cells. A quoted cell may span lines."""
    dialect = _make_dialect(header.delimiter)
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        # The extra line makes a quote that is left open in the last row span lines too.
        for line in itertools.chain(lines, ["\n"]):
            row_lines.append(line)
            yield line

    line_number = header.line_number + 1
    try:
        for cells in csv.reader(record_lines(), dialect):
            if len(row_lines) > 1:
                _validate_multiline_row(row_lines, header)
            yield line_number, [cell.strip() for cell in cells]
            line_number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise ValueError(
            f'{path}, line {line_number}: a quote (") is not closed in its row; close or delete it'
        ) from error


def _validate_multiline_row(row_lines: list[str], header: _Header) -> None:
    """Raises `csv.Error` unless each quote is closed at the end of a cell, and encloses no row."""
    cells = next(csv.reader(row_lines, _make_dialect(header.delimiter), strict=True))
    for cell in cells:
        # Two stray quotes in one column are valid CSV, but enclose at least one row's delimiters.
        is_multiline = "\n" in cell or "\r" in cell
        if is_multiline and cell.count(header.delimiter) >= len(header.column_names) - 1:
            raise csv.Error("a quoted cell contains a whole row")


def _normalize_column_names(cells: list[str]) -> list[str]:
    # In concatenated files, a repeated header starts with a byte order mark.
    return [cell.removeprefix("\ufeff").strip().lower() for cell in cells]


def _make_dialect(delimiter: str) -> csv.Dialect:
    dialect = csv.excel()
    dialect.delimiter = delimiter
    # Where spaces are the delimiter, two in a row enclose an empty cell.
    dialect.skipinitialspace = delimiter != " "
    return dialect


def _find_header(path: Path, lines: Iterator[str], required_columns: list[str]) -> _Header:
    """Consumes `lines` up to and including the header, skipping any title lines above it."""
    for line_number, line in enumerate(itertools.islice(lines, _MAX_HEADER_LINE_NUMBER), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], _make_dialect(delimiter)))
            column_names = _normalize_column_names(cells)
            if not set(required_columns[:2]) <= set(column_names):
                continue
            for name in [*required_columns, *{"set"}.intersection(column_names)]:
                if column_names.count(name) != 1:
                    raise ValueError(
                        f"{path}, line {line_number}: the header has {column_names.count(name)} "
                        f"columns named {name}, expected one"
                    )
            return _Header(line_number, delimiter, column_names)
    raise ValueError(
        f"{path} has no header with the columns moves and c1 to {required_columns[-1]}; "
        "evaluating a move requires the score of every action"
    )


def _parse_row(
    env: Env, line_number: int, cells: list[str], column_names: list[str], score_columns: list[str]
) -> Position:
    if any(cells[len(column_names) :]):
        raise ValueError(f"the row has {len(cells)} cells, but the header has {len(column_names)}")
    # Spreadsheets may omit trailing empty cells. `_validate_scores` checks which must be empty.
    row = dict(zip(column_names, cells, strict=False))
    scores = [_parse_score(name, row.get(name, "")) for name in score_columns]
    actions = _parse_moves_cell(env, row.get("moves", ""))
    return Position(line_number, unicodedata.normalize("NFC", row.get("set", "")), actions, scores)


def _parse_moves_cell(env: Env, cell: str) -> list[int]:
    if _FLOAT_PATTERN.fullmatch(cell):
        number = decimal.Decimal(cell)
        has_all_digits = len(number.as_tuple().digits) > number.adjusted()
        if has_all_digits and number == int(number):
            cell = str(int(number))
    try:
        return parse_moves(env, cell)
    except ValueError:
        if not _ROUNDED_MOVES_PATTERN.fullmatch(cell):
            raise
        raise ValueError(
            f"moves is {cell[:50]!r}, a number that may have lost digits; "
            "format the column as text in the spreadsheet"
        ) from None


def _parse_score(column_name: str, cell: str) -> float:
    if cell.lower() in _MISSING_SCORES:
        return math.nan
    try:
        # Only the sign is used, so a comma may be a decimal or a thousands separator.
        score = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise ValueError(f"{column_name} is {cell[:50]!r}, expected a number")
    return score
