"""Parsing a grid world's map, as typed in an editor or exported from a spreadsheet."""

import re
from typing import NamedTuple

import numpy as np

MAX_CELLS = 1_000_000
_SYMBOLS = ".#SGX"
_BLANK = " "
# A title has at least this many different letters that are not symbols. A line with fewer is more
# likely a row with a typo or with another program's symbols, which must not be skipped.
_MIN_TITLE_LETTERS = 3
# A Markdown code fence, or the line that tells Excel the delimiter.
_MARKUP_PATTERN = re.compile(r"\s*(```\w*|SEP=.)\s*")
_BLANK_HINT = "write . in each free cell"


class _Row(NamedTuple):
    line_number: int
    text: str
    cells: str  # one symbol or `_BLANK` for each cell
    is_delimited: bool  # whether `text` has a delimiter other than spaces between all its cells


def normalize_layout(layout: str) -> str:
    """Validates a map, and converts it to its canonical form.

    >>> normalize_layout("Level 1\\ns,,g\\n,#,x").split()
    ['S.G', '.#X']

    Args:
        layout: The map's text; see `GridWorld`.

    Returns:
        A line for each row, with one of `. # S G X` for each cell and no separators.

    Raises:
        TypeError: If `layout` is not a string.
        ValueError: If the map has an unknown character, rows of different lengths, blanks that may
            or may not be cells, more than `MAX_CELLS` cells, or not exactly one start.
    """
    if not isinstance(layout, str):
        raise TypeError(f"layout must be the map's text, got {layout!r}; is `slip=` missing?")
    all_rows = _parse_rows(layout)
    rows = [row for row in all_rows if row.cells.strip()]
    if not rows:
        raise ValueError("the map is empty, expected a line of . # S G X for each row")
    has_dots = any("." in row.cells for row in rows)
    if not has_dots:
        _require_regular_spacing(rows)

    lines = _select_columns(rows, has_dots)
    if not has_dots or any(_BLANK in line for line in lines):
        _require_no_blank_rows_or_margins(all_rows, rows)
    cell_count = len(lines) * len(lines[0])
    if cell_count > MAX_CELLS:
        raise ValueError(f"the map has {cell_count:,} cells, over the limit of {MAX_CELLS:,}")
    normalized_layout = "\n".join(lines).replace(_BLANK, ".")
    if normalized_layout.count("S") != 1:
        raise ValueError(f"the map must have one start S, got {normalized_layout.count('S')}")
    return normalized_layout


def _parse_rows(layout: str) -> list[_Row]:
    """Returns a row for each line below the title, including the lines without symbols."""
    rows: list[_Row] = []
    is_above_map = True
    for line_number, line in enumerate(layout.splitlines(), 1):
        # Spreadsheets export quotes and a byte order mark.
        text = re.sub('["\ufeff]', "", line).upper()
        if _MARKUP_PATTERN.fullmatch(text):
            continue
        if unknown := re.search(rf"[^{_SYMBOLS}\s,;|]", text):
            if is_above_map and _is_title(text):
                rows.clear()
                continue
            raise ValueError(f"map line {line_number}: {unknown[0]!r} is none of . # S G X")
        rows.append(_parse_row(line_number, text))
        is_above_map = is_above_map and not rows[-1].cells.strip()
    return rows


def _is_title(text: str) -> bool:
    # A row followed by a note has several symbols outside words, unlike "# Maze" or "Size 3 x 4".
    symbol_words = [word for word in re.split(r"[\s,;|]", text) if not word.strip(_SYMBOLS)]
    if sum(map(len, symbol_words)) > 1:
        return False
    other_letters = [letter for letter in text if letter.isalpha() and letter not in _SYMBOLS]
    symbol_count = sum(map(text.count, _SYMBOLS))
    return len(set(other_letters)) >= _MIN_TITLE_LETTERS and len(other_letters) > symbol_count


def _parse_row(line_number: int, text: str) -> _Row:
    if border_match := re.fullmatch(r"\s*\|(.*)\|\s*", text):
        text = border_match[1]
    # Next to another delimiter, a tab is only padding.
    fields = re.split("[,;|]" if re.search("[,;|]", text) else "\t", text)
    fields = ["".join(field.split()) for field in fields]
    cells = "".join(field or _BLANK for field in fields)
    is_delimited = len(fields) > 1 and len(cells) == len(fields)
    return _Row(line_number, text, cells if is_delimited else cells.strip(), is_delimited)


def _require_regular_spacing(rows: list[_Row]) -> None:
    """Rejects spaces that may stand for free cells: any but one between all neighboring cells."""
    spaced_rows = [row for row in rows if not re.search(r"[,;|]|\S\s*\t\s*\S", row.text)]
    if not spaced_rows:
        return
    first_text = spaced_rows[0].text
    indentation = first_text.removesuffix(first_text.lstrip())
    separator = " " if " " in first_text.strip() else ""
    for row in spaced_rows:
        if not row.is_delimited and row.text.rstrip() != indentation + separator.join(row.cells):
            raise ValueError(
                f"map line {row.line_number}: the spaces may be blank cells or separators; "
                f"{_BLANK_HINT}"
            )


def _select_columns(rows: list[_Row], has_dots: bool) -> list[str]:
    """Returns each row's cells, without the blank columns at the sides or from doubled tabs."""
    start = min(len(row.cells) - len(row.cells.lstrip()) for row in rows)
    end = max(len(row.cells.rstrip()) for row in rows)
    lines = [row.cells[start:end] for row in rows]
    for row, line in zip(rows, lines, strict=True):
        if len(line) != len(lines[0]):
            raise ValueError(
                f"map line {row.line_number} has {len(line)} cells, expected {len(lines[0])}; "
                f"if some are blank, {_BLANK_HINT}"
            )
    if has_dots and _BLANK in lines[0]:
        # The same number of blank columns between all the others is a repeated delimiter.
        filled_columns = np.flatnonzero((np.array([list(line) for line in lines]) != _BLANK).any(0))
        strides = np.diff(filled_columns).tolist()
        if len(strides) > 1 and len(set(strides)) == 1:
            return [line[:: strides[0]] for line in lines]
    return lines


def _require_no_blank_rows_or_margins(all_rows: list[_Row], rows: list[_Row]) -> None:
    """Where blank cells are free, a wholly blank row or outer column may be cells or padding."""
    if not any(row.is_delimited for row in rows):
        return
    for row in all_rows:
        if row.is_delimited and not row.cells.strip():
            raise ValueError(
                f"map line {row.line_number} has only blank cells, which may be free cells or "
                f"padding; {_BLANK_HINT}, or delete the line"
            )
    for name, index in (("first", 0), ("last", -1)):
        width = max(len(row.cells) for row in rows)
        if all(row.cells.ljust(width)[index] == _BLANK for row in rows):
            raise ValueError(
                f"the map's {name} column has only blank cells, which may be free cells or "
                f"padding; {_BLANK_HINT}, or delete the column"
            )
