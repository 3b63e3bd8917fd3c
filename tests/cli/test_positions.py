"""Reading a table of solved positions."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jmcts import envs
from jmcts.cli.positions import read_batches, read_positions
from tests.games import KEY

pytestmark = pytest.mark.compile_bound

HEADER = "set,moves,score,c1,c2,c3,c4,c5,c6,c7"
# The first player wins in column 1. The last row's scores are false, so that win is a mistake.
ROWS = [
    "a,121212,1,1,0,-1,-1,-1,-1,-1",
    "a,444444121212,1,1,0,-1,,-1,-1,-1",
    "[b],121212,1,0,1,0,0,0,0,0",
]
TABLE = "\n".join([HEADER, *ROWS]) + "\n"


def read_table(directory, content):
    path = directory / "positions.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_batches(envs.ConnectFour(), KEY, path, 2))


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TABLE, id="commas"),
        pytest.param(TABLE.replace(",", ";").replace("\n", "\r\n"), id="semicolons"),
        pytest.param(TABLE.replace(",", "\t").replace("\n", "\r"), id="tabs"),
        pytest.param(TABLE.replace(",", " "), id="spaces"),
        pytest.param(TABLE.replace(",", ", "), id="padded"),
        pytest.param(TABLE.replace("121212,", "121212.0,"), id="float-moves"),
        pytest.param(TABLE.replace(",121212,", ",1.21212E+05,"), id="exponent-moves"),
        pytest.param(TABLE.replace(",,", ",NA,"), id="missing-scores"),
        pytest.param(TABLE.replace("a,444", "A,444"), id="set-case"),
        pytest.param(TABLE.replace("a,", '"a" ,'), id="space-after-quote"),
        pytest.param(TABLE.replace("[b]", f"{HEADER}\n[b]"), id="repeated-header"),
        pytest.param(f"```csv\n{TABLE}```\n", id="code-fence"),
        pytest.param(
            "\ufeffA title, first\n\n"
            + TABLE.replace(HEADER, HEADER.upper()).replace("\n", "\n,,\n"),
            id="title-and-empty-rows",
        ),
    ],
)
def test_reads_every_dialect(tmp_path, content):
    first, last = read_table(tmp_path, content)
    positions = first.positions + last.positions
    assert [position.set_name for position in positions] == ["a", "a", "[b]"]
    assert positions[1].actions == [3] * 6 + [0, 1] * 3
    assert_array_equal(first.outcomes[1], [1, 0, -1, np.nan, -1, -1, -1])
    assert_array_equal(last.outcomes, [[0, 1, 0, 0, 0, 0, 0]])
    assert [len(leaf) for leaf in last.states] == [len(leaf) for leaf in first.states]


@pytest.mark.parametrize(
    ("set_names", "line_number"),
    [
        (['"a', "b", "c"], 2),
        (["a", '"b', '"c"'], 3),
        (['"a', 'b"', "c"], 2),
        (["a", "b", '"c'], 4),
        (['"a', *["b"] * 20_000], 2),
    ],
)
def test_stray_quote_is_reported_at_its_line(tmp_path, set_names, line_number):
    path = tmp_path / "positions.csv"
    path.write_text("moves,c1,c2,set\n" + "\n".join(f"1,0,0,{name}" for name in set_names))
    with pytest.raises(ValueError, match=f"line {line_number}: a quote"):
        list(read_positions(envs.Pig(), path))


def test_quoted_cell_may_span_lines(tmp_path):
    path = tmp_path / "positions.csv"
    path.write_text('moves,c1,c2,set\n1,0,0,"short,\nwide"\n2,0,0,5" board\n')
    positions = [position[:3] for position in read_positions(envs.Pig(), path)]
    assert positions == [(2, "short,\nwide", [0]), (4, '5" board', [1])]


INVALID_TABLES = {
    "line 5: moves is '1.2E+17', a number that may have lost": TABLE + "a,1.2E+17,0,0,0,0,0,0,0,0",
    "line 1: the header has 2 columns named set": TABLE.replace("score", "Set"),
    "line 6: move 2 is '9'": TABLE + "\na,19,0,0,0,0,0,0,0,0",
    "line 5: move 7 (1) is not legal": TABLE + "a,1111111,0,0,0,0,0,0,0,0",
    "line 5: the game is already over": TABLE + "a,1212121,0,0,0,0,0,0,0,0",
    "line 5: c3 is 'win', expected a number": TABLE + "a,1,0,0,0,win,0,0,0,0",
    "line 5: c4 is empty, but is a legal move": TABLE + "a,1,0,0,0,0",
    "line 5: c1 has a score, but is not a legal move": TABLE + "a,111111,0,0,0,0,0,0,0,0",
    "line 5: the row has 11 cells": TABLE + "a,1,0,0,0,0,0,0,0,0,0",
    "line 1: the header has 2 columns named c6": TABLE.replace("c7", "c6"),
    "contains no positions": HEADER,
    "no header with the columns moves and c1 to c7": "4453 1\n",
    "is not UTF-8": TABLE.encode("utf-16"),
    "over the limit": "x" * 200_000,
}


@pytest.mark.parametrize("message", INVALID_TABLES)
def test_rejects_an_invalid_table(tmp_path, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read_table(tmp_path, INVALID_TABLES[message])
