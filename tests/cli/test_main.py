"""Dispatch, help and error reporting."""

import sys

import pytest

import jmcts

pytestmark = pytest.mark.compile_bound


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan chess", "unknown env 'chess', expected bandit, "),
        ("plan connect-four --moves 48", "move 2 is '8', expected one of 1 to 7"),
        ("plan connect-four --moves 1111111", "move 7 (1) is not legal"),
        ("plan connect-four --moves 12121212", "move 8 (2) comes after the end of the game"),
        ("plan pig --slip 0.1", "--slip applies to gridworld, not to pig"),
        ("plan connect-four --simulations 0", "--simulations must be at least 1"),
        ("plan connect-four --simulations 0 --seconds 1", "--simulations must be at least 1"),
        ("plan nowhere:Env", "No module named 'nowhere'"),
        ("plan tests.games:Hall", "module tests.games has no attribute 'Hall'"),
        ("plan pig --points 0", "--points must be at least 1"),
        ("plan pig --tree-nodes 0", "--tree-nodes must be at least 1"),
        ("match pig uct uct --games 0", "--games must be at least 1"),
        ("match pig uct uct --second-simulations 0", "--second-simulations must be at least 1"),
        ("train pig --out unused --minutes nan", "--minutes must be finite"),
        ("train pig --out unused --minutes 1e308", "--minutes must be at most"),
        ("train pig --out unused --num-games 0", "--num-games must be at least 1"),
        ("play pig --seat 3", "--seat must be at most 2"),
        ("match pig uct random --trees 0", "--trees must be at least 1"),
        ("eval connect-four --positions missing.csv", "[Errno 2] No such file"),
        ("train pig --out unused --process-id 0", "--coordinator, --num-processes and"),
        ("study gridworld --window", "--window and --all-games apply to parallel"),
        ("study gridworld --positions unused.csv", "--positions applies to parallel"),
        ("study ensemble --simulations 100", "num_simulations must be a multiple of 64"),
    ],
)
def test_invalid_input_is_one_line_on_stderr(run_command, arguments, message):
    exit_status, stdout, stderr = run_command(*arguments.split())
    assert (exit_status, stdout) == (1, "")
    (line,) = stderr.splitlines()
    assert line.startswith(f"jmcts: {message}")


def test_traceback_variable_raises_the_original_error(run_command, monkeypatch):
    monkeypatch.setenv("JMCTS_TRACEBACK", "1")
    with pytest.raises(ValueError, match="unknown env"):
        run_command("plan", "chess")


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("undefined", "faulty.py, line 5: NameError: name 'undefined' is not defined"),
        ("1 +", "SyntaxError"),
        ("action[None] * float('nan')", "the search encountered NaN"),
    ],
)
def test_error_in_a_user_env_is_one_line(run_command, tmp_path, monkeypatch, reward, message):
    (tmp_path / "faulty.py").write_text(
        "import tests.games\n"
        "class FaultyEnv(tests.games.Corridor):\n"
        "    def step(self, key, state, action):\n"
        "        step = super().step(key, state, action)\n"
        f"        return step._replace(reward={reward})\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    exit_status, stdout, stderr = run_command("plan", "faulty:FaultyEnv", "--simulations", 20)
    sys.modules.pop("faulty", None)
    assert (exit_status, stdout) == (1, "")
    (line,) = [line for line in stderr.splitlines() if not line.startswith("Device: ")]
    assert message in line


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("plan", "--tree-nodes"),
        ("eval", "--batch-size"),
        ("train", "--learning-rate"),
        ("match", "--second-simulations"),
        ("play", "--seat"),
        ("study", "--all-games"),
    ],
)
def test_help_lists_options_and_no_docstring_sections(run_command, capsys, command, option):
    with pytest.raises(SystemExit, match="0"):
        run_command(command, "--help")
    help_text = capsys.readouterr().out
    assert option in help_text
    assert "Args" not in help_text
    assert "ValueError" not in help_text
    assert "None" not in help_text
    assert "STR" not in help_text.partition("\n")[0]


def test_version_option_prints_the_version(run_command):
    assert run_command("--version") == (0, f"jmcts {jmcts.__version__}\n", "")
