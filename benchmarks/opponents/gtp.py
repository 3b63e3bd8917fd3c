"""A client for the Go Text Protocol, version 2, which Othello engines use too."""

import contextlib
import os
import select
import subprocess
import time
from collections.abc import Sequence
from typing import Self


class GtpError(Exception):
    """The engine exited, exceeded its timeout, or sent a malformed or a failure response."""


class GtpRejectionError(GtpError):
    """The engine sent a failure response, after which it accepts further commands."""


class GtpClient:
    """A context manager that owns one engine process.

    Args:
        command_line: The engine's executable and its arguments.
        timeout_seconds: The maximum time to wait for one response.
    """

    def __init__(self, command_line: Sequence[str], timeout_seconds: float = 600) -> None:
        self._name = os.path.basename(command_line[0])
        self._timeout_seconds = timeout_seconds
        self._process = subprocess.Popen(
            command_line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the process, even if it is searching."""
        with self._process:
            self._process.kill()

    def send_command(self, command: str) -> str:
        """Sends one command and waits for its response.

        Returns:
            The response, without its `=` and the surrounding whitespace.

        Raises:
            GtpRejectionError: If the engine rejects the command.
            GtpError: If the engine exits, exceeds the timeout, or sends a malformed response.
        """
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # Reading the response reports the exit.
            self._process.stdin.write(f"{command}\n".encode())
        response = self._read_response(command)
        text = response[1:].strip()
        if response.startswith("?"):
            raise GtpRejectionError(f"{self._name} rejected {command!r}: {text}")
        if not response.startswith("="):
            raise GtpError(f"{self._name} answered {command!r} with {response!r}, which is not GTP")
        return text

    def _read_response(self, command: str) -> str:
        """Reads up to the empty line that ends a response."""
        stdout = self._process.stdout
        assert stdout is not None
        deadline = time.monotonic() + self._timeout_seconds
        response = b""
        while not response.endswith(b"\n\n"):
            if not select.select([stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
                self._process.kill()  # A late response would be read as that of the next command.
                raise GtpError(
                    f"{self._name} did not answer {command!r} in {self._timeout_seconds:g} s"
                )
            chunk = stdout.read(4096)
            if not chunk:
                raise GtpError(f"{self._name} exited before it answered {command!r}")
            response = (response + chunk.replace(b"\r", b"")).lstrip(b"\n")
        return response.decode(errors="replace")
