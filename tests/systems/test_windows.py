import struct
import sys
import threading

import psutil
import pytest

if sys.platform != "win32":
    pytest.skip("needs Windows, or Wine", allow_module_level=True)

from flashstream import FlashStreamError
from flashstream.store.writer import StoreWriter
from flashstream.systems import windows
from flashstream.utils import files
from flashstream.utils.paths import expand_user_path, make_directory_label


def pack_core_record(efficiency_class, cpus):
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX, for a core."""
    return struct.pack("<IIBB20xHQH6x", 0, 48, cpus.bit_count() > 1, efficiency_class, 1, cpus, 0)


@pytest.mark.parametrize(
    ("allowed_cpus", "expected"),
    [(range(8), (2, 4)), ([0, 1, 4], (1, 1)), ([0, 1], (1, 0)), ([5, 6], (2, 0))],
)
def test_core_counts_respect_affinity(monkeypatch, allowed_cpus, expected):
    records = [pack_core_record(1, 0b11), pack_core_record(1, 0b1100)]
    records += [pack_core_record(0, 1 << cpu) for cpu in range(4, 8)]
    monkeypatch.setattr(windows, "_read_core_records", lambda: b"".join(records))
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: allowed_cpus)
    assert windows.count_cores() == expected


@pytest.mark.parametrize("name", ["name:Q8_0", "nul", "con.store", "what?", "ends."])
def test_reserved_store_name_is_rejected(tmp_path, name):
    with pytest.raises(FlashStreamError, match="Windows does not allow"):
        StoreWriter(tmp_path / "owner" / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["owner/name:Q8_0", "C:\\models\\con.gguf", "D:aux.q4.gguf"])
def test_directory_label_is_valid_for_any_model_name(tmp_path, name):
    with StoreWriter(directory := tmp_path / f"{make_directory_label(name)}-0123"):
        assert list(tmp_path.iterdir()) == [directory]


def test_only_long_path_is_extended():
    assert str(expand_user_path("C:/models/smol")) == "C:\\models\\smol"
    assert str(expand_user_path(f"C:/x/../{'m' * 200}")) == f"\\\\?\\C:\\{'m' * 200}"


def test_replace_retries_until_reader_closes(tmp_path):
    (path := tmp_path / "zarr.json").write_bytes(b"old")
    threading.Timer(0.2, path.open("rb").close).start()
    files.write_durably(path, b"new")
    assert path.read_bytes() == b"new"
