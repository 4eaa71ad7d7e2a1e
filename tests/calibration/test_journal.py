import os

import pytest

from flashstream.calibration.journal import ResumeJournal
from flashstream.errors import FlashStreamError


def test_a_failed_update_keeps_the_previous_entries(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    journal = ResumeJournal(path := tmp_path / "journal.json")
    journal.update(layers=1, text=[4, 5])
    journal.update(layers=2)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        journal.update(layers=3, windows=1)
    for instance in (journal, ResumeJournal(path)):
        assert (instance["layers"], instance["text"], "windows" in instance) == (2, [4, 5], False)


@pytest.mark.parametrize("content", [b"", b'{"layers": ', b"[1]", b"\xff\xfe\xfd"])
def test_a_corrupt_journal_is_reported_and_kept(tmp_path, content):
    (path := tmp_path / "journal.json").write_bytes(content)
    with pytest.raises(FlashStreamError, match=r"journal\.json is corrupt"):
        ResumeJournal(path)
    assert path.read_bytes() == content
