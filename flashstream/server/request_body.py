"""Collecting a request's JSON body without the images, audio and files in its history.

The model reads none of them, and a client sends them all again with every turn. Discarding them
as they arrive keeps them out of the memory budget and out of the limit on a body's size.
"""

import re
from dataclasses import dataclass

from flashstream.server.errors import ApiError

MAX_DEPTH = 256  # more than the JSON parser accepts
_MAX_NAME_BYTES = 32
_HISTORY_KEYS = {b"messages", b"input"}
# Only these lead to media. Under any other key is a client's own JSON, such as a call's arguments.
_CONTAINER_KEYS = {
    *(b"content", b"output", b"outputs", b"source", b"file", b"images", b"image_url"),
    *(b"input_audio", b"audio", b"audio_url", b"video_url", b"frames"),
}
_MEDIA_KEYS = {b"images", b"image_url", b"audio_url", b"video_url", b"url", b"file_data"}
# These hold text if their object has one of _TEXT_TYPES, and its `type` may come after them.
_AMBIGUOUS_KEYS = {b"data", b"result", b"encrypted_content"}
_TEXT_TYPES = {b"text", b"encrypted_content"}
_DELIMITER = re.compile(rb'["{}\[\]:,]')
_STRING_CONTENT = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)


@dataclass(slots=True)
class _Container:
    """An open object or array."""

    is_object: bool
    in_history: bool
    key: bytes  # of the current member. An array has its own key.
    expects_key: bool
    type_name: bytes = b""
    deferred: bytearray | None = None  # the value of an ambiguous key
    deferred_offset: int = 0  # where it belongs in the body


def _find_string_end(chunk: bytes, start: int) -> int:
    """Return the index of the closing quote or a last unpaired backslash, else `len(chunk)`."""
    quote = chunk.find(b'"', start)
    end = len(chunk) if quote < 0 else quote
    if chunk.find(b"\\", start, end) < 0:
        return end  # base64 takes this path, at the speed of memchr
    match = _STRING_CONTENT.match(chunk, start)
    assert match
    return match.end()


class MediaFilter:
    """Replaces each media string with an empty one. It leaves syntax errors to the parser."""

    def __init__(self, max_bytes: int) -> None:
        """The caller must stop once `body` has more than `max_bytes`."""
        self.body = bytearray()
        self._max_bytes = max_bytes
        self._stack = [_Container(False, False, b"", False)]
        self._in_string = False
        self._string_start = 0
        self._target: bytearray | None = None  # receives the open string's content
        self._carry = b""  # a backslash that ended the last chunk

    @property
    def buffered_bytes(self) -> int:
        return len(self.body) + sum(len(container.deferred or b"") for container in self._stack)

    def feed(self, chunk: bytes) -> None:
        chunk, self._carry, offset = self._carry + chunk, b"", 0
        while offset < len(chunk):
            scan = self._scan_string if self._in_string else self._scan_structure
            offset = scan(chunk, offset)

    def _scan_string(self, chunk: bytes, start: int) -> int:
        end = _find_string_end(chunk, start)
        if self._target is not None and len(self._target) <= self._max_bytes:
            self._target += chunk[start:end]
        if chunk.startswith(b'"', end):
            self._close_string()
        else:
            self._carry = chunk[end:]
        return end + 1

    def _scan_structure(self, chunk: bytes, start: int) -> int:
        delimiter = _DELIMITER.search(chunk, start)
        end = delimiter.end() if delimiter else len(chunk)
        self.body += chunk[start:end]
        match delimiter and delimiter[0]:
            case b'"':
                self._open_string()
            case b"{" | b"[" as bracket:
                self._open_container(is_object=bracket == b"{")
            case b"}" | b"]" if len(self._stack) > 1:
                self._close_container()
            case b":" | b"," as separator:
                self._stack[-1].expects_key = separator == b"," and self._stack[-1].is_object
        return end

    def _open_string(self) -> None:
        parent = self._stack[-1]
        self._in_string, self._string_start, self._target = True, len(self.body), self.body
        if parent.expects_key or not parent.in_history:
            return
        if parent.key in _MEDIA_KEYS:
            self._target = None
        elif parent.key in _AMBIGUOUS_KEYS:
            is_media = parent.type_name and parent.type_name not in _TEXT_TYPES
            self._target = parent.deferred = None if is_media else bytearray()
            parent.deferred_offset = len(self.body)

    def _close_string(self) -> None:
        parent = self._stack[-1]
        name = bytes(self.body[self._string_start : self._string_start + _MAX_NAME_BYTES])
        if parent.expects_key:
            parent.key = name
        elif parent.key == b"type":
            parent.type_name = name
        self.body += b'"'
        self._in_string, self._target = False, None

    def _open_container(self, is_object: bool) -> None:
        if len(self._stack) > MAX_DEPTH:
            raise ApiError(f"the body is nested more than {MAX_DEPTH} levels deep")
        parent = self._stack[-1]
        if len(self._stack) == 2:  # a member of the request itself
            in_history = parent.key in _HISTORY_KEYS
        else:
            is_container = not parent.is_object or parent.key in _CONTAINER_KEYS
            in_history = parent.in_history and is_container
        self._stack.append(_Container(is_object, in_history, parent.key, expects_key=is_object))

    def _close_container(self) -> None:
        container = self._stack.pop()
        if container.deferred and container.type_name in _TEXT_TYPES:
            self.body[container.deferred_offset : container.deferred_offset] = container.deferred
