"""The Hub's two kinds of file hash: SHA-256 for LFS files, and Git's blob id for the others."""

import hashlib
import re
from pathlib import Path

import Crypto
from Crypto.Hash import SHA256
from Crypto.Util._raw_api import c_uint8_ptr

from flashstream.utils.progress import ProgressCallback, ignore_progress

GIT_HASH_DIGITS = 40
BLOCK_BYTES = 1 << 20
STATE_FORMAT = f"pycryptodome {Crypto.__version__}"  # a saved state is valid in this format only
_MAX_STATE_BYTES = 256  # the library's struct takes 120


def is_hash(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", text))


def matches_hash(
    path: Path, expected_hash: str, progress: ProgressCallback = ignore_progress
) -> bool:
    size, is_git_hash = path.stat().st_size, len(expected_hash) == GIT_HASH_DIGITS
    hasher = hashlib.sha1(b"blob %d\0" % size) if is_git_hash else hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            hasher.update(block)
            progress("Verifying", file.tell(), size)
    return hasher.hexdigest() == expected_hash


class ResumableSha256(SHA256.SHA256Hash):
    """A SHA-256 whose state can be saved, so that a resumed pull need not start a file again.

    hashlib's state is opaque. PyCryptodome's is a struct without pointers, which the library's own
    copy function moves to and from a buffer. That function is not public, so a test covers it.
    """

    def save_state(self) -> str:
        state = bytearray(_MAX_STATE_BYTES)
        SHA256._raw_sha256_lib.SHA256_copy(self._state.get(), c_uint8_ptr(state))
        return state.rstrip(b"\0").hex()

    def restore_state(self, saved_state: str) -> None:
        state = bytearray.fromhex(saved_state).ljust(_MAX_STATE_BYTES, b"\0")
        SHA256._raw_sha256_lib.SHA256_copy(c_uint8_ptr(state), self._state.get())
