"""What a part's `info` records of its origin on the Hub.

`source` is one name under which it was requested, with the commit that the name had, and
`other_sources` has the rest. `verification` has the hashes that its weight files matched.
"""

from typing import Any

type SourceRecord = dict[str, Any]


def get_sources(info: dict[str, Any]) -> list[SourceRecord]:
    return [info["source"], *info.get("other_sources", [])] if info.get("source") else []


def make_source_fields(sources: list[SourceRecord]) -> dict[str, Any]:
    """Return the entries of `info` that hold `sources`. One that follows main comes first."""
    sources = sorted(sources, key=lambda source: bool(source["revision"]))
    return {"source": sources[0] if sources else None, "other_sources": sources[1:]}


def merge_sources(*sources: SourceRecord) -> list[SourceRecord]:
    """Keep the last record of each request."""
    by_request = {(s["asked_repo"].lower(), s["asked_tag"], s["revision"]): s for s in sources}
    return list(by_request.values())


def is_verified(info: dict[str, Any]) -> bool | None:
    """Return whether the part matched the Hub's hashes, or None if its source was local.

    Release 0.2 did not record a store's source.
    """
    return bool(info.get("verification")) if info.get("source", True) else None
