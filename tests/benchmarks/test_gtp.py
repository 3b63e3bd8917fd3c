"""The GTP client, against a fake engine."""

import sys

import pytest

from benchmarks.opponents.gtp import GtpClient, GtpError, GtpRejectionError

FAKE_ENGINE = r"""
import sys

RESPONSES = {
    "name": "= Fake\n\n",
    "clear_board": "=\n\n",
    "list_commands": "\r\n= name\r\nplay\r\n\r\n",
    "showboard": "= " + "x" * 100_000 + "\n\n",
    "play black z9": "? illegal move\n\n",
    "banner": "Welcome\n\n",
    "incomplete": "= d3\n",
}
for line in sys.stdin:
    if line.strip() not in RESPONSES:
        break
    print(RESPONSES[line.strip()], end="", flush=True)
"""
COMMAND_LINE = [sys.executable, "-I", "-S", "-c", FAKE_ENGINE]


@pytest.fixture
def client():
    with GtpClient(COMMAND_LINE) as client:
        yield client


def test_responses_are_parsed(client):
    assert client.send_command("name") == "Fake"
    assert client.send_command("clear_board") == ""
    assert client.send_command("list_commands") == "name\nplay"
    assert client.send_command("showboard") == "x" * 100_000


def test_the_engine_is_usable_after_a_rejection(client):
    with pytest.raises(GtpRejectionError, match="rejected 'play black z9': illegal move"):
        client.send_command("play black z9")
    assert client.send_command("name") == "Fake"


def test_a_malformed_response_is_an_error(client):
    with pytest.raises(GtpError, match=r"Welcome.*not GTP"):
        client.send_command("banner")


def test_an_exit_is_an_error_for_every_later_command(client):
    for command in ("crash", "name"):
        with pytest.raises(GtpError, match=f"exited before it answered '{command}'"):
            client.send_command(command)


def test_an_incomplete_response_exceeds_the_timeout():
    client = GtpClient(COMMAND_LINE, timeout_seconds=0.1)
    with client, pytest.raises(GtpError, match=r"did not answer 'incomplete' in 0\.1 s"):
        client.send_command("incomplete")
