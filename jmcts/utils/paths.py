"""Checks of file paths."""

import os
import re
from pathlib import Path

# `Path` reduces "gs://bucket" to "gs:/bucket". A scheme of one letter would be a Windows drive.
_URL_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def validate_local_path(name: str, path: str | os.PathLike[str]) -> Path:
    """Checks that a path is not a URL, which `Path` would take for a relative path.

    Args:
        name: The parameter's name, for the error message.
        path: The path.

    Returns:
        The path as a `Path`.

    Raises:
        TypeError: If `path` is neither a string nor a path object.
        ValueError: If `path` starts with a scheme, such as `gs://`.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got a {type(path).__name__}")
    if url_match := _URL_PATTERN.match(str(path)):
        raise ValueError(
            f"{name} must be a local path, got the URL {str(path)!r}; remote {url_match[1]}:// "
            "paths are not supported, so mount the storage or use a local copy"
        )
    return Path(path)
