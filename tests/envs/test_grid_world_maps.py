"""Parsing a grid world's map."""

import pytest

from jmcts import envs


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("S,,,G\n,#,,X", id="blank-cells"),
        pytest.param('"s";"";"";"g"\r\n\r\n"";"#";" ";"x"\r\n', id="quoted-blank-cells"),
        pytest.param("S\t\t\tG\n\t#\t\tX", id="blank-cells-between-tabs"),
        pytest.param("|S| | |G|\n| |#| |X|", id="blank-cells-between-bars"),
        pytest.param("S,.,,G\n,#,.,X", id="blank-cells-and-dots"),
        pytest.param(",,,,,\n,S,.,.,G,\n,,,,,\n,.,#,.,X\n,,,,,", id="blank-margins"),
        pytest.param("S,\t.,\t.,\tG\n.,\t#,\t.,\tX", id="padded-delimiters"),
        pytest.param("S\t\t.\t\t.\t\tG\n.\t\t#\t\t.\t\tX", id="doubled-tabs"),
        pytest.param("S . . G\n\t\t.  #  .  X\t\n\t", id="irregular-whitespace"),
        pytest.param("sep=;\nLevel 1;;;\n\nS;;;G\n;#;;X", id="title"),
        pytest.param("```text\nS..G\n.#.X\n```", id="code-fence"),
    ],
)
def test_spellings_give_one_layout(layout):
    assert envs.GridWorld(layout).layout == "S..G\n.#.X"


@pytest.mark.parametrize("layout", ["SG\n#X", "\n  S G\n  # X\n  ", "S,G\n#,X", "S\tG\n#\tX"])
def test_map_may_have_no_free_cells(layout):
    assert envs.GridWorld(layout).layout == "SG\n#X"


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("S,,G\n,,\n,#,X", "line 2 has only blank cells"),
        ("S,,G\n,#,X\n,,", "line 3 has only blank cells"),
        ("S,G,\n#,X,", "last column has only blank cells"),
        (",S,,G\n,.,#,X", "first column has only blank cells"),
        ("S,,G\n,#", "line 2 has 2 cells, expected 3; if some are blank"),
        ("S G\n #X", "line 2: the spaces may be blank cells"),
        ("#####\n#S G#\n#####", "line 2: the spaces may be blank cells"),
        ("S   G", "line 1: the spaces may be blank cells"),
        ("WWWW\nS..G", "line 1: 'W' is none of"),
        ("S..G\nLevel 2\n.#.X", "line 2: 'L' is none of"),
        (".,.,G,the top row\nS,.,.", "line 1: 'T' is none of"),
        ("Level 1\n", "the map is empty"),
    ],
)
def test_ambiguous_map_is_rejected(layout, message):
    with pytest.raises(ValueError, match=message):
        envs.GridWorld(layout)
