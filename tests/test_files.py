import os
import stat

import pytest

from flashstream.utils.files import PARTIAL_SUFFIX, write_atomically

requires_posix = pytest.mark.skipif(
    os.name != "posix", reason="needs POSIX permissions and directory syncs"
)


@pytest.mark.parametrize("locked", [False, True])
def test_old_file_remains_until_write_completes(tmp_path, locked):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path, locked=locked) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    with write_atomically(path, locked=locked) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"new", [path])


def test_concurrent_writers_do_not_interleave(tmp_path):
    with write_atomically(path := tmp_path / "file") as first:
        first.write(b"first")
        with write_atomically(path) as second:
            second.write(b"the second")
        assert path.read_bytes() == b"the second"
    assert path.read_bytes() == b"first"


def test_locked_write_removes_stale_partial_file(tmp_path):
    (tmp_path / f"file{PARTIAL_SUFFIX}").write_bytes(b"left by a killed process")
    with write_atomically(path := tmp_path / "file", locked=True) as file:
        file.write(b"new")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"new", [path])


@requires_posix
@pytest.mark.parametrize("durable", [False, True])
def test_file_is_synced_before_rename_and_directory_after(tmp_path, monkeypatch, durable):
    path, syncs = tmp_path / "file", []

    def record_fsync(descriptor):
        status = os.fstat(descriptor)
        syncs.append(
            ("directory" if stat.S_ISDIR(status.st_mode) else status.st_size, path.exists())
        )

    monkeypatch.setattr(os, "fsync", record_fsync)
    with write_atomically(path, durable=durable) as file:
        file.write(b"12345")
    assert syncs == [(5, False), ("directory", True)] * durable


@requires_posix
@pytest.mark.parametrize(("private", "mode"), [(True, 0o600), (False, 0o644)])
def test_file_mode_applies_from_creation(tmp_path, request, private, mode):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    with write_atomically(path := tmp_path / "file", private=private) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
    assert stat.S_IMODE(path.stat().st_mode) == mode
