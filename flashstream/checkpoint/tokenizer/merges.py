"""Read and write the merges of a BPE tokenizer's JSON in batches.

Gemma has half a million, which as Python and `tokenizers` objects take more memory than the model.
"""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

Merge = tuple[str, str]
_BATCH_SIZE = 4096
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_MERGE = rb"(?:%s|\[\s*%s\s*,\s*%s\s*\])" % (_STRING, _STRING, _STRING)  # "a b", or ["a", "b"]
_FIRST_MERGE = re.compile(rb'"merges"\s*:\s*\[\s*(%s)' % _MERGE)
_MERGE_BATCH = re.compile(rb"(?:\s*,\s*%s){1,%d}+" % (_MERGE, _BATCH_SIZE))


def _iter_batches(data: bytes, position: int) -> Iterator[re.Match[bytes]]:
    while batch := _MERGE_BATCH.match(data, position):
        yield batch
        position = batch.end()


def keep_first_merge(data: bytes) -> bytes:
    if not (first := _FIRST_MERGE.search(data)):
        return data
    end = max((batch.end() for batch in _iter_batches(data, first.end())), default=first.end())
    return data[: first.end()] + data[end:]


def read_merges(data: bytes) -> Iterator[Merge]:
    if not (first := _FIRST_MERGE.search(data)):
        return
    yield _parse_merge(json.loads(first[1]))
    for batch in _iter_batches(data, first.end()):
        yield from map(_parse_merge, json.loads(b"[%s]" % batch[0].partition(b",")[2]))


def _parse_merge(merge: str | list[str]) -> Merge:
    pair = merge.split(" ") if isinstance(merge, str) else merge
    if len(pair) != 2:
        raise ValueError(f"the merge {merge!r:.80} is not two tokens")
    return pair[0], pair[1]


def _dump_compact_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def serialize_with_merges(document: dict[str, Any], merges: Iterable[Merge]) -> bytes:
    """Return the JSON of the tokenizer `document`, with its merges replaced by `merges`."""
    output = io.BytesIO()

    def write_items(items: Iterator[Any], container: type) -> None:
        separator = b""
        while batch := container(islice(items, _BATCH_SIZE)):
            output.write(separator + _dump_compact_json(batch)[1:-1])
            separator = b","

    model = document["model"]
    settings = {name: value for name, value in model.items() if name not in ("vocab", "merges")}
    steps = {name: value for name, value in document.items() if name != "model"}
    header = _dump_compact_json({**steps, "model": settings})
    output.write(header.removesuffix(b"}}") + b',"vocab":{')
    write_items(iter(model["vocab"].items()), dict)
    output.write(b'},"merges":[')
    write_items(iter(merges), list)
    output.write(b"]}}")
    return output.getvalue()
