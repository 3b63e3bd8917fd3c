"""The scripts that set up a checkout, run against stub programs so that nothing is installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS_DIRECTORY = Path(__file__).parents[2] / "scripts"
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not SCRIPTS_DIRECTORY.exists(), reason="needs a checkout on Linux"
)

# Acts as the interpreter, as a virtual environment's interpreter, and as its `jmcts`.
PYTHON_STUB = """
case "$1 $2" in
"-c import sys"*) echo 3.99 ;;
"-c "*) echo "Device: stub" >&2 ;;
"-m venv") mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/jmcts" ;;
*) echo "${0##*/} $* ${XLA_PYTHON_CLIENT_PREALLOCATE:-}" >>"$CALL_LOG" ;;
esac
"""


class Checkout:
    """A copy of the scripts, whose PATH has only stubs and the basic shell utilities."""

    def __init__(self, root):
        self.root = root
        shutil.copytree(SCRIPTS_DIRECTORY, root / "scripts")
        (root / "pyproject.toml").touch()
        os.utime(root / "pyproject.toml", (0, 0))
        (root / "calls").touch()
        (root / "pci").mkdir()
        (root / "bin").mkdir()
        for utility in ("bash", "cp", "dirname", "mkdir", "touch"):
            (root / "bin" / utility).symlink_to(shutil.which(utility))
        self.add_stub("python3", PYTHON_STUB)

    def add_stub(self, name, body):
        path = self.root / "bin" / name
        path.write_text(f"#!/usr/bin/env bash\n{body}\n")
        path.chmod(0o755)

    def add_pci_device(self, vendor_id, device_id):
        directory = self.root / "pci" / device_id
        directory.mkdir()
        (directory / "vendor").write_text(f"{vendor_id}\n")
        (directory / "device").write_text(f"{device_id}\n")

    def run_script(self, name, *arguments, **variables):
        variables |= {"PATH": str(self.root / "bin"), "CALL_LOG": str(self.root / "calls")}
        command = [self.root / "scripts" / name, *arguments]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    def detect_accelerator(self, **variables):
        return self.run_script("detect-accelerator", self.root / "pci", **variables)

    def read_calls(self):
        return [line.split() for line in (self.root / "calls").read_text().splitlines()]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ("580.65.06, 9.0", "cuda13"),
        ("580.65.06, 7.5", "cuda13"),
        ("595.45, 12.0", "cuda13"),
        ("580.65.06, 7.0", "cuda12"),
        ("575.57.08, 9.0", "cuda12"),
        ("525.60.13, 5.2", "cuda12"),
        ("580.65.06, 6.1\n580.65.06, 8.6", "cuda12"),
        ("580.65.06, 8.6\n580.65.06, 6.1", "cuda12"),
        ("580.65.06, 5.0\n580.65.06, 8.6", "cuda13"),
        ("520.61.05, 8.0", "cpu"),
        ("535.104.05, 5.0", "cpu"),
        ("580.65.06, [N/A]", "cpu"),
    ],
)
def test_cuda_build_follows_the_driver_and_compute_capability(checkout, gpus, expected):
    checkout.add_stub("nvidia-smi", f"echo '{gpus}'")
    process = checkout.detect_accelerator()
    assert process.stdout == f"{expected}\n"
    assert ("No usable GPU" in process.stderr) == (expected == "cpu")


def test_failing_nvidia_smi_selects_the_cpu(checkout):
    checkout.add_stub("nvidia-smi", "echo 'NVIDIA-SMI has failed'; exit 9")
    process = checkout.detect_accelerator()
    assert (process.returncode, process.stdout) == (0, "cpu\n")
    assert "NVIDIA-SMI has failed" in process.stderr


def test_tpu_is_detected_by_vendor_and_device_id(checkout):
    checkout.add_pci_device("0x1ae0", "0x0042")  # A network adapter.
    checkout.add_pci_device("0x8086", "0x0062")
    process = checkout.detect_accelerator()
    assert (process.stdout, process.stderr) == ("cpu\n", "")
    checkout.add_pci_device("0x1ae0", "0x0063")
    assert checkout.detect_accelerator().stdout == "tpu\n"


def test_variable_overrides_the_detection(checkout):
    checkout.add_stub("nvidia-smi", "echo '580.65.06, 9.0'")
    assert checkout.detect_accelerator(JMCTS_ACCELERATOR="cpu").stdout == "cpu\n"
    process = checkout.run_script("jmcts", "plan", JMCTS_ACCELERATOR="cuda11")
    assert (process.returncode, checkout.read_calls()) == (1, [])
    assert "must be cuda13, cuda12, tpu or cpu, got 'cuda11'" in process.stderr


@pytest.mark.parametrize(
    ("accelerator", "arguments", "extras", "venv_name"),
    [
        ("cpu", [], "", ".venv-3.99"),
        ("cpu", ["dev"], "[dev]", ".venv-3.99"),
        ("cuda12", [], "[cuda12]", ".venv-3.99-cuda12"),
        ("cuda13", ["dev"], "[dev,cuda13]", ".venv-3.99-cuda13"),
    ],
)
def test_setup_installs_the_extra_once(checkout, accelerator, arguments, extras, venv_name):
    process = checkout.run_script("setup", *arguments, JMCTS_ACCELERATOR=accelerator)
    assert process.stdout == f"{checkout.root / venv_name}\n"
    assert f"with JAX for {accelerator}" in process.stderr
    checkout.run_script("setup", *arguments, JMCTS_ACCELERATOR=accelerator)
    checkout.run_script("jmcts", "plan", JMCTS_ACCELERATOR=accelerator)
    install_call, command_call = checkout.read_calls()
    assert install_call[-1] == f"{checkout.root}{extras}"
    assert command_call == ["jmcts", "plan"]


@pytest.mark.parametrize(("uv_status", "installers"), [(0, ["uv"]), (1, ["uv", "python"])])
def test_setup_prefers_uv_and_falls_back_to_pip(checkout, uv_status, installers):
    checkout.add_stub("uv", f'echo "uv $*" >>"$CALL_LOG"; exit {uv_status}')
    assert checkout.run_script("setup", JMCTS_ACCELERATOR="cpu").returncode == 0
    assert [call[0] for call in checkout.read_calls()] == installers


def test_failed_installation_is_reported_and_not_recorded(checkout):
    checkout.add_stub("python3", "[[ $2 != pip ]] || exit 1" + PYTHON_STUB)
    assert checkout.run_script("setup", JMCTS_ACCELERATOR="cpu").returncode == 1
    assert not list(checkout.root.glob(".venv*/installed-*"))


@pytest.mark.parametrize(("accelerator", "worker_count"), [("cuda13", "auto"), ("tpu", "0")])
def test_test_script_prints_the_device_and_shares_it(checkout, accelerator, worker_count):
    process = checkout.run_script("test", JMCTS_ACCELERATOR=accelerator)
    assert "Device: stub" in process.stderr
    pytest_call = checkout.read_calls()[-1]
    assert pytest_call[2:5] == ["pytest", "--numprocesses", worker_count]
    assert pytest_call[-1] == "false"  # XLA_PYTHON_CLIENT_PREALLOCATE
