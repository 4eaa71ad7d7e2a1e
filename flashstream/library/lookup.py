"""Resolve a name to a store in the library, without the network."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath

from flashstream.checkpoint.provenance import SourceRecord
from flashstream.errors import FlashStreamError, StoreError
from flashstream.library.entries import (
    DEFAULT_QUANT,
    UNAVAILABLE,
    Alias,
    list_entries,
    require_available,
)
from flashstream.store.manifest import METADATA
from flashstream.systems import machine
from flashstream.utils.hub_names import DEFAULT_GGUF_QUANT, QUANTS, HubName, parse_hub_name
from flashstream.utils.paths import make_directory_label

_MIN_COMMIT_DIGITS = 7


def split_quant(name: HubName, quant: str | None) -> tuple[HubName, str | None]:
    """Move a GGUF quant into the name's tag, and one of `QUANTS` out of it."""
    if quant and quant not in QUANTS:
        if name.tag and name.tag.lower() != quant.lower():
            raise FlashStreamError(f"{name} and --quant {quant} contradict each other")
        return name._replace(tag=quant), None
    if name.tag in QUANTS and not quant and "gguf" not in name.repo.lower():
        return name._replace(tag=None), name.tag
    return name, quant


def matches_source(source: SourceRecord, name: HubName) -> bool:
    """Return whether `source` has the repository, file and revision of `name`."""
    file, revision = source["file"] or "", name.revision or ""
    repos = source["repo"], source["asked_repo"], HubName(source["repo"]).short_name
    tags = source["tag"], source["asked_tag"], file, PurePosixPath(file).name
    is_commit = len(revision) >= _MIN_COMMIT_DIGITS and source["commit"].startswith(revision)
    return (
        name.repo.lower() in map(str.lower, repos)
        and (not name.tag or name.tag.lower() in (tag.lower() for tag in tags if tag))
        and (not revision or revision == source["revision"] or is_commit)
    )


def list_aliases() -> list[Alias]:
    return [alias for entry in list_entries() for alias in entry.aliases]


def _matches_name(alias: Alias, name: HubName, quant: str | None) -> bool:
    if alias.entry.error_state:
        label = make_directory_label(str(name._replace(revision=None)))
        return label.lower() == alias.entry.label.lower()
    if quant not in (None, alias.quant):
        return False
    if alias.source:
        return matches_source(alias.source, name)
    has_tag = not name.tag or name.tag.lower() == (alias.hub_name.tag or "").lower()
    return name.repo.lower() == alias.hub_name.repo.lower() and has_tag and not name.revision


def match_name(text: str, quant: str | None, aliases: list[Alias]) -> list[Alias]:
    """Return the aliases whose directory name, full name or short name is `text`."""
    exact = [alias for alias in aliases if text == alias.entry.root.name]
    if exact or not (name := parse_hub_name(text)):
        return exact or [alias for alias in aliases if text == alias.name]
    return [alias for alias in aliases if _matches_name(alias, *split_quant(name, quant))]


def match_prefix(text: str, quant: str | None, aliases: list[Alias]) -> list[Alias]:
    """Return those whose short name starts with these words, as `smollm2-135m` does."""
    if not (name := parse_hub_name(text)) or "/" in name.repo:
        return []
    prefix = re.compile(rf"{re.escape(name.repo)}[-_]", re.IGNORECASE)
    return [
        alias
        for alias in aliases
        if prefix.match(short := alias.hub_name.short_name)
        and _matches_name(alias, *split_quant(name._replace(repo=short), quant))
    ]


def resolve_owner(name: HubName) -> HubName:
    """Expand a short name to its repository, if the library has exactly one that matches."""
    sources = (alias.source for alias in list_aliases() if alias.source)
    repos = {source["repo"] for source in sources if matches_source(source, HubName(name.repo))}
    return name._replace(repo=repos.pop()) if len(repos) == 1 else name


def describe_choices(aliases: list[Alias]) -> str:
    """List an unambiguous name for each alias: its own, or else its directory's."""
    choices = dict.fromkeys((alias.name, alias.entry.root) for alias in aliases)
    names = [name for name, _ in choices]
    labels = (name if names.count(name) == 1 else f"{root.name} ({name})" for name, root in choices)
    return f"{', '.join(sorted(labels))} (in {machine.get_stores_directory()})"


def make_ambiguity_error(text: str, aliases: list[Alias]) -> StoreError:
    return StoreError(f"{text} is ambiguous, and could be any of: {describe_choices(aliases)}")


def filter_if_any(aliases: list[Alias], condition: Callable[[Alias], object]) -> list[Alias]:
    return list(filter(condition, aliases)) or aliases


def _is_default_variant(alias: Alias) -> bool:
    """Whether it is the file and quant that its repository's plain name would fetch."""
    requested_tag = alias.source["asked_tag"] if alias.source else alias.hub_name.tag
    is_default_file = not requested_tag or alias.hub_name.tag == DEFAULT_GGUF_QUANT
    return alias.quant == DEFAULT_QUANT and is_default_file


def find_alias(text: str, quant: str | None = None) -> Alias | None:
    """Return the name of a finished store that `text` means, if there is one."""
    aliases, name = list_aliases(), parse_hub_name(text)
    finished = [alias for alias in aliases if alias.entry.parts]
    matches = match_name(text, quant, finished) or match_prefix(text, quant, finished)
    if not matches:
        unavailable = [alias for alias in aliases if alias.entry.error_state == UNAVAILABLE]
        if name and "/" not in name.repo:  # only the Hub can tell which directory a full name has
            for alias in match_name(text, quant, unavailable):
                require_available(alias.entry.root)
        return None
    matches = filter_if_any(matches, lambda alias: not alias.entry.lacks_provenance)
    if len({alias.source and alias.source["repo"] for alias in matches}) == 1:
        matches = filter_if_any(matches, lambda a: a.hub_name.revision == (name and name.revision))
        matches = filter_if_any(matches, _is_default_variant)
        matches = filter_if_any(matches, lambda alias: not alias.is_superseded)
        if matches[0].source and len({(alias.name, alias.quant) for alias in matches}) == 1:
            # A pull was interrupted before it took the name from the older store.
            return max(matches, key=lambda alias: (alias.entry.root / METADATA).stat().st_mtime_ns)
    if len({alias.entry for alias in matches}) > 1:
        raise make_ambiguity_error(text, matches)
    return matches[0]
