"""The library on storage that fails: nothing is lost, and each error names its cause and path."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest

NAME = "acme/m"


@pytest.fixture
def root(hub, checkpoint, cli, list_models):
    hub.publish(NAME, checkpoint())
    cli("pull", NAME)
    return Path(list_models()[NAME]["path"])


def inject_error(patch, method_name, path_pattern, error_number):
    """Make a method of Path fail for the paths that match `path_pattern`."""
    original = getattr(Path, method_name)

    def call_or_fail(path, *arguments, **options):
        if path.full_match(path_pattern):
            raise OSError(error_number, os.strerror(error_number))
        return original(path, *arguments, **options)

    patch.setattr(Path, method_name, call_or_fail)


@pytest.mark.parametrize("command", [("pull", NAME), ("generate", NAME, "--prompt", "a")])
@pytest.mark.parametrize(
    ("method_name", "file_name"), [("open", "weights/head/c/0/0"), ("stat", "zarr.json")]
)
def test_a_read_error_deletes_nothing(
    hub, root, cli, tmp_path, monkeypatch, command, method_name, file_name
):
    shutil.rmtree(tmp_path / "cache/verified")
    versions = {path: path.stat().st_ctime_ns for path in root.rglob("*")}
    hub.sent_sizes.clear()
    with monkeypatch.context() as patch:
        inject_error(patch, method_name, root / file_name, errno.EIO)
        assert f"cannot read {root / file_name}: {os.strerror(errno.EIO)}" in cli(
            *command, fails=True
        )
    assert "up to date" in cli("pull", NAME) and sum(hub.sent_sizes) < 20_000
    assert versions == {path: path.stat().st_ctime_ns for path in root.rglob("*")}


def test_list_and_rm_include_an_interrupted_pulls_files(
    hub, checkpoint, cli, list_models, tmp_path
):
    hub.publish(NAME, checkpoint())
    hub.intercept = lambda method, path: sum(hub.sent_sizes) > 300_000 and (503,)
    cli("pull", NAME, fails=True)
    (work_directory,) = tmp_path.glob("cache/downloads/*/")
    for _ in range(2):  # with the store's directory, and before that exists
        paths = [*work_directory.rglob("*"), *tmp_path.glob("cache/stores/**/*")]
        expected_bytes = sum(path.stat().st_size for path in paths if path.is_file())
        assert list_models()["m"]["size_bytes"] == pytest.approx(expected_bytes, rel=0.1)
        shutil.rmtree(tmp_path / "cache/stores", ignore_errors=True)
    cli("rm", NAME)
    assert not list_models() and not work_directory.exists()


def test_apple_double_files_are_not_stores(root, list_models):
    root.with_name(f"._{root.name}").write_bytes(bytes(4096))
    assert set(list_models()) == {NAME}


def test_a_store_on_an_absent_drive_is_unavailable(root, cli, list_models, tmp_path):
    (drive := tmp_path / "drive").mkdir()
    root.rename(drive / "m")
    root.symlink_to(drive / "m")
    drive.rename(tmp_path / "unmounted")
    assert list_models()["m"]["problem"] == "unavailable" and "unavailable" in cli("list")
    for command in (("pull", NAME), ("chat", NAME), ("chat", "m"), ("verify", root)):
        assert f"unavailable, as its target {drive / 'm'} is missing" in cli(*command, fails=True)
    (tmp_path / "unmounted").rename(drive)
    assert "intact" in cli("verify", NAME)


def test_a_library_on_an_absent_drive_is_not_called_empty(cli, tmp_path):
    (tmp_path / "cache").symlink_to(tmp_path / "drive")
    assert f"{tmp_path / 'cache'} is unavailable" in cli("list", fails=True)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no flock")
def test_rm_without_flock_names_the_cause(root, cli, monkeypatch):
    def refuse_lock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", refuse_lock)
    message = cli("rm", NAME, fails=True)
    assert "does not support flock" in message and str(root) in message and root.exists()


@pytest.mark.parametrize("command", ["chat", "verify", "plan", "pull"])
def test_a_missing_gguf_is_named(cli, command):
    assert "models/m.gguf: no such file" in cli(command, "models/m.gguf", fails=True)


@pytest.mark.parametrize(
    ("method_name", "path_pattern", "error_number"),
    [
        ("mkdir", "**", errno.EROFS),
        ("open", "downloads/*/files/*", errno.ENOSPC),
        ("open", "downloads/*/pieces/*", errno.ENOSPC),
        ("mkdir", "stores/**", errno.EROFS),
    ],
)
def test_a_full_or_read_only_cache_is_named(
    hub, checkpoint, cli, tmp_path, monkeypatch, method_name, path_pattern, error_number
):
    hub.publish(NAME, checkpoint())
    with monkeypatch.context() as patch:
        inject_error(patch, method_name, tmp_path / "cache" / path_pattern, error_number)
        message = cli("pull", NAME, fails=True).splitlines()[-1]
    assert str(tmp_path / "cache") in message and os.strerror(error_number) in message
    assert "is ready" in cli("pull", NAME)
