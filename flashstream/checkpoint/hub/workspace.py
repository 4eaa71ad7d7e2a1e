"""The work directory of a pull. It is deleted unless the pull was interrupted and can resume."""

import gc
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from flashstream.checkpoint.hub import sources
from flashstream.checkpoint.hub.failures import AccessError
from flashstream.checkpoint.hub.fetcher import SEGMENTS
from flashstream.checkpoint.hub.file_selection import get_tag
from flashstream.checkpoint.hub.remote_file import REJECTED
from flashstream.checkpoint.hub.repository import Repository
from flashstream.checkpoint.source import CheckpointSource
from flashstream.errors import CheckpointError, FlashStreamError, HubError
from flashstream.store.manifest import compute_digest
from flashstream.systems import machine
from flashstream.utils import cache_files
from flashstream.utils.files import translate_write_errors
from flashstream.utils.hub_names import HubName
from flashstream.utils.locks import acquire_lock
from flashstream.utils.paths import make_directory_label
from flashstream.utils.progress import ProgressCallback
from flashstream.utils.terminal import print_note

FILES, COMMIT = "files", "commit"


def _open_pinned_repository(name: HubName, directory: Path, commit: str | None) -> Repository:
    """Open `name` at the commit of an unfinished pull, if the Hub still has that commit."""
    saved_commit = (cache_files.read_cache_file(directory / COMMIT) or b"").decode()
    if saved_commit and commit in (None, saved_commit):
        try:
            return Repository(name, directory / FILES, saved_commit)
        except HubError:
            raise
        except CheckpointError:
            pass
    repository = Repository(name, directory / FILES, commit)
    cache_files.remove_path(directory)
    cache_files.write_cache_file(directory / COMMIT, repository.listing.commit.encode())
    return repository


def make_hub_source(
    repository: Repository, work_directory: Path, progress: ProgressCallback
) -> CheckpointSource:
    name, listing = repository.name, repository.listing
    tag = repository.gguf and get_tag(repository.gguf, repository.ggufs)
    short_name = str(HubName(HubName(listing.repo).short_name, tag))
    source: CheckpointSource
    if repository.offline_error:
        source = sources.OfflineHubSource(repository, short_name)
    elif repository.gguf or repository.weight_names[0].endswith(".safetensors"):
        source = sources.StreamingHubSource(repository, short_name, work_directory)
    else:
        source = sources.PickledHubSource(repository, short_name, progress)
    source.offline_error = repository.offline_error
    source.hub_record = {
        "repo": listing.repo,
        "revision": name.revision,
        "commit": listing.commit,
        "file": repository.gguf,
        "tag": tag,
        "asked_repo": name.repo,  # which may since have been renamed
        "asked_tag": name.tag,
    }
    return source


def _can_resume(directory: Path, error: BaseException) -> bool:
    """Return whether a retry may get past `error`, and has fetched data to reuse."""
    if isinstance(error, CheckpointError) and not isinstance(error, (HubError, AccessError)):
        return False
    has_pickles = any(map(os.path.getsize, directory.glob(f"{FILES}/*.bin")))
    return (directory / SEGMENTS).exists() or has_pickles or any(directory.rglob(f"*{REJECTED}"))


@contextmanager
def hide_work_directory(directory: Path, name: HubName) -> Iterator[None]:
    """Rewrite error messages to name files by their repository instead of their local path."""
    try:
        yield
    except FlashStreamError as error:
        error.args = (str(error).replace(str(directory / FILES), name.repo),)
        raise


@contextmanager
def open_pull(
    name: HubName,
    progress: ProgressCallback,
    role: str = "model",
    commit: str | None = None,
    keep: bool = False,
) -> Iterator[CheckpointSource]:
    """Lock and open a pull of `name`. With `keep`, fetched data stays for the next pull."""
    key = compute_digest([[name.repo, name.tag, name.revision], role])[:16]
    directory = machine.get_downloads_directory() / f"{make_directory_label(name.short_name)}-{key}"
    with ExitStack() as cleanup:
        with translate_write_errors(directory):
            acquire_lock(directory.with_name(f"{directory.name}.lock"), f"pulling {name}", cleanup)
        try:
            with hide_work_directory(directory, name):
                with translate_write_errors(directory):
                    repository = _open_pinned_repository(name, directory, commit)
                    source = make_hub_source(repository, directory, progress)
                if source.offline_error and not keep:
                    print_note(f"Using the copy in Hugging Face's cache: {source.offline_error}")
                source.work_directory = directory
                cleanup.callback(source.close)
                yield source
                source.close()
        except BaseException as error:
            keep = _can_resume(directory, error)
            raise
        finally:
            if not keep:
                gc.collect()  # Windows deletes no file that is still mapped
                shutil.rmtree(directory, ignore_errors=True)
