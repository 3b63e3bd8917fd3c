"""Running part of a test in a new Python process."""

import gc
import os
import subprocess
import sys
from pathlib import Path


def run_in_subprocess(function, **environment):
    """Calls a module-level function in a new process, with extra environment variables."""
    name = function.__name__
    program = (
        f"import gc; gc.set_threshold({gc.get_threshold()[0]}); "
        f"from {function.__module__} import {name}; {name}()"
    )
    subprocess.run(
        [sys.executable, "-W", "error::FutureWarning", "-c", program],
        env=os.environ | environment,
        cwd=Path(__file__).parents[1],
        check=True,
    )
