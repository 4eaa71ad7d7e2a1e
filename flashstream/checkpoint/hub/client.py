"""Requests to Hugging Face: a repository's listing, and byte ranges of its files."""

import logging
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from flashstream.checkpoint.hub import failures
from flashstream.checkpoint.hub.failures import Backoff, UnexpectedResponseError, translate_errors
from flashstream.checkpoint.hub.hashing import is_hash, matches_hash
from flashstream.utils.hub_names import HubName
from flashstream.utils.progress import ProgressCallback, ignore_progress

RETRY_DELAYS_S = (0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0)  # between attempts that make no progress
_LISTING_RETRY_COUNT = 3  # low, as Hugging Face's cache may replace an unavailable Hub
_EXPIRED_URL_STATUSES = (400, 401, 403, 404, 410)  # a signed URL expires after about an hour

logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it warns about missing tokens


class RepositoryListing(NamedTuple):
    """A repository at one commit."""

    repo: str  # as the Hub spells it
    commit: str
    sizes: dict[str, int]  # of each file
    hashes: dict[str, str]  # of the files for which the listing has one


def _is_safe_path(file: str) -> bool:
    """Return whether `file` stays inside a directory that it is joined to, on every OS."""
    return not re.search(r"[\\:\0]|^/|(^|/)\.\.(/|$)", file)


def get_cache_directory(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def list_repository(name: HubName) -> RepositoryListing:
    with translate_errors(name):
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        request = partial(
            hf.model_info, name.repo, revision=name.revision, timeout=timeout, files_metadata=True
        )
        try:
            info = Backoff(RETRY_DELAYS_S[:_LISTING_RETRY_COUNT]).call(request, fail_fast=True)
        except errors.HFValidationError:
            raise
        except (ValueError, TypeError, KeyError):
            raise UnexpectedResponseError("model information that is not valid JSON") from None
        if not is_hash(str(info.sha)):
            raise UnexpectedResponseError("no commit for the model")
    files = [file for file in info.siblings or () if _is_safe_path(file.rfilename)]
    sizes = {file.rfilename: file.size or 0 for file in files}
    # An LFS file's blob id is that of its pointer. A gated repository may mask its SHA-256.
    hashes = {f.rfilename: f.lfs.sha256 for f in files if f.lfs and is_hash(str(f.lfs.sha256))}
    return RepositoryListing(info.id, str(info.sha), sizes, hashes)


@dataclass
class HubFile:
    """One file of a pinned commit."""

    model: HubName  # for messages
    listing: RepositoryListing
    name: str

    def __post_init__(self) -> None:
        self._url = hf.hf_hub_url(self.listing.repo, self.name, revision=self.listing.commit)
        with translate_errors(self.model):
            Backoff(RETRY_DELAYS_S).call(self._resolve_location)

    def _resolve_location(self) -> None:
        """Follow the Hub's redirect once, so that range requests bypass its rate limits."""
        timeout, headers = constants.HF_HUB_ETAG_TIMEOUT, {"Accept": "*/*"}
        metadata = hf.get_hf_file_metadata(self._url, timeout=timeout, headers=headers)
        if not metadata.etag or not re.fullmatch(r"[\w-]+", metadata.etag):
            raise UnexpectedResponseError(f"no hash for {self.name}")
        self.size = self.listing.sizes[self.name] or metadata.size or 0
        self.etag, self._location = metadata.etag, metadata.location

    @property
    def expected_hash(self) -> str | None:
        """An LFS file's SHA-256, or another's Git blob id. A mirror may give neither."""
        return self.listing.hashes.get(self.name, self.etag if is_hash(self.etag) else None)

    def find_in_hub_cache(self) -> Path | None:
        """Return a copy in Hugging Face's cache, from any commit: blobs are named by hash."""
        repo, commit = self.listing.repo, self.listing.commit
        blob = get_cache_directory(repo) / "blobs" / self.etag
        linked = hf.try_to_load_from_cache(repo, self.name, revision=commit)
        paths = [Path(linked), blob] if isinstance(linked, str) else [blob]
        return next((p for p in paths if p.is_file() and p.stat().st_size == self.size), None)

    def matches_file(self, path: Path, progress: ProgressCallback = ignore_progress) -> bool:
        is_complete = path.stat().st_size == self.size
        expected_hash = self.expected_hash
        return is_complete and (not expected_hash or matches_hash(path, expected_hash, progress))

    def _request_range(self, start: int, stop: int) -> Iterator[bytes]:
        is_hub = urlsplit(self._location)[:2] == urlsplit(self._url)[:2]
        headers = build_hf_headers(token=None if is_hub else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        timeout = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, failures.MAX_TIMEOUT_S)
        with get_session().stream("GET", self._location, headers=headers, timeout=timeout) as reply:
            hf_raise_for_status(reply)
            is_full_file = reply.status_code == 200 and (start, stop) == (0, self.size)
            expected_range = f"bytes {start}-{stop - 1}/{self.size}"
            if not (is_full_file or reply.headers.get("Content-Range") == expected_range):
                raise UnexpectedResponseError(f"other bytes of {self.name} than requested")
            for chunk in reply.iter_bytes():
                if (start := start + len(chunk)) > stop:
                    raise UnexpectedResponseError(f"more bytes of {self.name} than requested")
                yield chunk
        if start < stop:
            raise httpx2.ReadError("the response ended early")

    def read(self, span: range, stopped: threading.Event | None = None) -> Iterator[bytes]:
        """Yield the bytes `span` in chunks, continuing from the last one after a failure."""
        position, stopped = span.start, stopped or threading.Event()
        backoff, is_renewed = Backoff(RETRY_DELAYS_S, stopped), False
        with translate_errors(self.model):
            while position < span.stop:
                try:
                    for chunk in self._request_range(position, span.stop):
                        if stopped.is_set():
                            raise InterruptedError
                        position, backoff.attempt_count = position + len(chunk), 0
                        is_renewed = False
                        yield chunk
                except httpx2.HTTPError as error:
                    if not is_renewed and failures.get_status_code(error) in _EXPIRED_URL_STATUSES:
                        Backoff(RETRY_DELAYS_S, stopped).call(self._resolve_location)
                        is_renewed = True
                    elif not backoff.wait_to_retry(error):
                        raise
