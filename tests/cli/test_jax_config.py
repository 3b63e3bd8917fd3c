"""The command's compilation cache."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import pathlib, sys, jax
from jmcts.cli import jax_config

jax_config.enable_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(jax.lax.neg)(1.0)
entry_path = max(pathlib.Path(sys.argv[1]).iterdir(), key=lambda path: path.stat().st_size)
entry_path.write_bytes(b"damaged")
jax.clear_caches()
jax.jit(jax.lax.neg)(1.0)
assert entry_path.read_bytes() != b"damaged"
jax.clear_caches()
jax.config.update("jax_raise_persistent_cache_errors", True)
jax.jit(jax.lax.neg)(1.0)
"""


@pytest.mark.jax_versions
def test_damaged_cache_entry_is_replaced_without_a_warning(tmp_path):
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    del variables["JAX_COMPILATION_CACHE_DIR"]
    command = [sys.executable, "-c", SCRIPT, tmp_path / "jmcts"]
    process = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "compilation cache" not in process.stderr
