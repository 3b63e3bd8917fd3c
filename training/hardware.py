"""The properties of the devices that a preset adapts to."""

import dataclasses
from typing import Self

import jax
from jax.sharding import Mesh

from jmcts.backend.config import get_default_platform
from jmcts.backend.memory import get_memory_limit

# The vendors' peak dense 16-bit TFLOP/s, by a part of `device_kind`. The first match counts.
_PEAK_TERAFLOPS = {
    "B200": 2250,
    "H200": 989,
    "H100": 989,
    "MI300": 1307,
    "L40S": 362,
    "A100": 312,
    "TPU v6": 918,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v4": 275,
}
_DEFAULT_PEAK_TERAFLOPS = 100
_FLOAT32_PEAK_TERAFLOPS = 10
_MIN_BFLOAT16_COMPUTE_CAPABILITY = 8.0
_MAX_MEMORY_BYTES = 2**37  # also stands for a limit that a device does not report


@dataclasses.dataclass(frozen=True)
class Hardware:
    """A set of equal devices.

    Attributes:
        is_accelerator: Whether they are GPUs or TPUs.
        device_count: Their number, in all processes.
        memory_bytes: The memory of each accelerator, or of the host for CPUs.
        peak_flops: The FLOP/s of one accelerator's matrix products, or 0 for a CPU.
        has_bfloat16: Whether bfloat16 is faster than float32.
    """

    is_accelerator: bool
    device_count: int
    memory_bytes: float
    peak_flops: float = 0
    has_bfloat16: bool = False

    @classmethod
    def from_mesh(cls, mesh: Mesh | None) -> Self:
        """Describes the devices of a mesh.

        Args:
            mesh: The mesh, or None for the default device alone.

        Returns:
            The description.
        """
        if mesh is None:
            return cls.from_device(jax.local_devices(backend=get_default_platform())[0], 1)
        return cls.from_device(mesh.local_devices[0], mesh.size)

    @classmethod
    def from_device(cls, device: jax.Device, device_count: int) -> Self:
        """Describes several devices of one kind.

        Args:
            device: One of them, which belongs to this process.
            device_count: Their number.

        Returns:
            The description.
        """
        memory_bytes = min(get_memory_limit(device), _MAX_MEMORY_BYTES)
        if device.platform == "cpu":
            return cls(False, device_count, memory_bytes)
        if not _supports_bfloat16(device):
            return cls(True, device_count, memory_bytes, 1e12 * _FLOAT32_PEAK_TERAFLOPS)
        peaks = (peak for name, peak in _PEAK_TERAFLOPS.items() if name in device.device_kind)
        peak_flops = 1e12 * next(peaks, _DEFAULT_PEAK_TERAFLOPS)
        return cls(True, device_count, memory_bytes, peak_flops, has_bfloat16=True)


def _supports_bfloat16(device: jax.Device) -> bool:
    try:
        return float(device.compute_capability) >= _MIN_BFLOAT16_COMPUTE_CAPABILITY
    except (AttributeError, ValueError):  # Only NVIDIA's GPUs report a number.
        return True
