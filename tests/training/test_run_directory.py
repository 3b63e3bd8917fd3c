import dataclasses
import errno
import fcntl
import os
import stat

import pytest

from jmcts.training import RunError
from jmcts.training.run_directory import lock_run_directory
from tests.training.helpers import CONFIG, read_files, train_small_run

pytestmark = pytest.mark.compile_bound


def test_a_foreign_or_locked_directory_is_rejected_and_unchanged(copied_run):
    original_files = read_files(copied_run)
    with pytest.raises(RunError, match=r"another configuration: width is 8 in run\.json, got 9"):
        train_small_run(copied_run, config=dataclasses.replace(CONFIG, width=9))
    with pytest.raises(RunError, match="contains other files"):
        train_small_run(copied_run / "checkpoints")
    with pytest.raises(RunError, match="is a file, expected a directory"):
        train_small_run(copied_run / "run.json")
    with (
        lock_run_directory(copied_run, is_new_run=False),
        pytest.raises(RunError, match="in use by another process"),
    ):
        train_small_run(copied_run)
    assert read_files(copied_run) == original_files


def test_locking_works_under_the_rules_of_nfs(copied_run, monkeypatch):
    original_flock = fcntl.flock

    def lock_only_writable_files(descriptor, operation):
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if is_read_only or stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        original_flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", lock_only_writable_files)
    with (
        lock_run_directory(copied_run, is_new_run=False),
        pytest.raises(RunError, match="in use by another process"),
        lock_run_directory(copied_run, is_new_run=False),
    ):
        pass


def test_a_file_system_without_locks_gives_a_warning(copied_run, monkeypatch, caplog):
    def raise_no_locks(descriptor, operation):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", raise_no_locks)
    with lock_run_directory(copied_run, is_new_run=False):
        assert "has no locks" in caplog.text
