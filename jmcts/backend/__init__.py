"""How a search executes on CPUs and accelerators. Nothing here knows a rule or an env."""

from jmcts.backend.compilation import get_compiler_options
from jmcts.backend.config import (
    get_backend_name,
    get_default_platform,
    override,
    prefers_large_batches,
)

__all__ = [
    "get_backend_name",
    "get_compiler_options",
    "get_default_platform",
    "override",
    "prefers_large_batches",
]
