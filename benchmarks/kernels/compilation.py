"""Compiles for the machine's GPU, or for an H100 where there is none."""

import functools
from collections.abc import Callable

import jax
from jax.experimental import topologies

from benchmarks.programs import Program
from jmcts import backend

# XLA's GpuTargetConfigProto for an H100 SXM. With it, the compiler needs no device.
_H100_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  driver_version: "13.0.0"
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 84929347584
  memory_bandwidth: 3352320000000
}
"""


class MissingCompilerError(RuntimeError):
    """The machine has neither a GPU nor JAX's CUDA plugin."""


@functools.cache
def get_target_device() -> jax.Device:
    """Returns the first GPU, or else an H100 that can be compiled for but not run on.

    Raises:
        MissingCompilerError: If JAX cannot compile for a GPU.
    """
    device = jax.devices()[0]  # This also registers the CUDA plugin.
    if device.platform == "gpu":
        return device
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", topology="1x1x1", target_config=_H100_TARGET_CONFIG
        )
    except RuntimeError as error:
        raise MissingCompilerError(
            "counting kernels requires JAX's CUDA compiler, but no GPU. Install it with "
            "`pip install 'jax[cuda13]'` (about 4 GB, Linux only), and set JAX_PLATFORMS=cpu "
            f"on a machine with no GPU. JAX reported: {error}"
        ) from error
    return topology.devices[0]


def compile_for_gpu(build: Callable[[], Program]) -> jax.stages.Compiled:
    """Compiles a program on the lockstep backend for `get_target_device()`.

    Args:
        build: Returns the program. Only the shapes and dtypes of its arguments are used.
    """
    sharding = jax.sharding.SingleDeviceSharding(get_target_device())
    with backend.override("lockstep"):
        function, arguments = build()
        abstract_arguments = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            jax.eval_shape(lambda *arguments: arguments, *arguments),
        )
        return jax.jit(function).lower(*abstract_arguments).compile()
