"""Command buffers are requested exactly where JAX accepts compiler options."""

import jax
import numpy as np
import pytest

from jmcts import backend
from jmcts.backend import compilation


@pytest.fixture
def cuda_platform(monkeypatch):
    monkeypatch.setattr(compilation, "_is_cuda", lambda: True)
    monkeypatch.delenv("XLA_FLAGS", raising=False)


@pytest.mark.jax_versions
@pytest.mark.usefixtures("cuda_platform")
def test_xla_accepts_the_options_and_nested_calls_omit_them():
    increment = compilation.jit_search()(lambda x: x + 1)
    assert increment(1) == 2
    assert jax.jit(lambda: increment(2))() == 3
    assert jax.vmap(increment)(np.arange(2)).tolist() == [1, 2]


@pytest.mark.jax_versions
@pytest.mark.usefixtures("cuda_platform")
def test_an_outermost_call_passes_the_options(monkeypatch):
    monkeypatch.setattr(compilation, "_COMMAND_TYPES", "UNKNOWN_TYPE")
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_gpu_enable_command_buffer"):
        compilation.jit_search()(lambda x: x + 1)(1)


@pytest.mark.usefixtures("cuda_platform")
def test_xla_flags_take_precedence(monkeypatch):
    assert "WHILE" in backend.get_compiler_options()["xla_gpu_enable_command_buffer"]
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    assert backend.get_compiler_options() == {}


def test_only_an_nvidia_gpu_has_options():
    is_nvidia = "NVIDIA" in jax.devices()[0].device_kind or "Tesla" in jax.devices()[0].device_kind
    assert bool(backend.get_compiler_options()) == is_nvidia
    with jax.default_device(jax.devices("cpu")[0]):
        assert backend.get_compiler_options() == {}
