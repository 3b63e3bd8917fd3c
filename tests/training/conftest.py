import shutil

import pytest

from jmcts.training import loop
from tests.training.helpers import get_trainer, train_small_run


@pytest.fixture(autouse=True)
def _share_trainers(monkeypatch):
    """Makes `train` reuse the trainer, and so the compiled step, of an earlier call."""
    monkeypatch.setattr(loop, "Trainer", get_trainer)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """The directory of a complete small run, which tests must not modify."""
    run_directory = tmp_path_factory.mktemp("finished_run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "Trainer", get_trainer)
        train_small_run(run_directory)
    return run_directory


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copied_run")
