"""Convert between text and tokens."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from flashstream.text.chat_format import ChatFormat
from flashstream.text.encoder import WindowedEncoder
from flashstream.text.message_adapters import Message, Tool

# A model with no template continues the messages as plain text.
_NO_TEMPLATE = "{{ messages | map(attribute='content') | join('\\n') }}"

# Byte-level vocabularies map a printable byte to itself, and the others to U+0100 and up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_BY_CHARACTER = {chr(code): byte for code, byte in enumerate([*range(256), *_UNPRINTABLE])}


class TextCodec:
    """A model's tokenizer and chat templates. `config` is the manifest's `text` entry."""

    def __init__(self, tokenizer: bytes, config: dict[str, Any]) -> None:
        self._encoder = WindowedEncoder(tokenizer, config)
        self.tokenizer = self._encoder.tokenizer
        self._config = config
        self.has_template = bool(config["chat_template"])
        self.end_tokens: list[int] = config.get("end_tokens", [])
        self._formats: dict[str, ChatFormat] = {}

    def get_chat_format(self, has_tools: bool = False) -> ChatFormat:
        """If `has_tools`, prefer the template named `tool_use`, as transformers does."""
        tool_use = self._config.get("chat_templates", {}).get("tool_use") if has_tools else None
        source = tool_use or self._config["chat_template"] or _NO_TEMPLATE
        if source not in self._formats:
            tokens_by_id = self.tokenizer.get_added_tokens_decoder()
            added_tokens = {token.content for token in tokens_by_id.values()}
            self._formats[source] = ChatFormat(source, self._config["special_tokens"], added_tokens)
        return self._formats[source]

    @cached_property
    def special_ids(self) -> dict[int, str]:
        added_tokens = self.tokenizer.get_added_tokens_decoder()
        return {
            token_id: token.content for token_id, token in added_tokens.items() if token.special
        }

    def get_token_bytes(self, token: int) -> bytes:
        """Return the bytes of `token` in mid-text, which may be a partial character."""
        name = self.tokenizer.id_to_token(token) or ""
        decoder = self.tokenizer.decoder
        text = decoder.decode(["a", name])[1:] if decoder else name
        if "\ufffd" not in text:
            return text.encode()
        if match := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(match[1])
        is_byte_level = {*name} <= BYTE_BY_CHARACTER.keys()
        return bytes(map(BYTE_BY_CHARACTER.__getitem__, name)) if is_byte_level else text.encode()

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool = True) -> list[int]:
        return self._encoder.encode(text, max_tokens, add_special_tokens)

    def encode_continuation(self, text: str) -> list[int]:
        """Encode `text` with no prefix space. Return [] if no encoding reproduces it."""
        for prefix in ("", "\x02"):
            tokens = self.tokenizer.encode(prefix + text, add_special_tokens=False).ids
            for start in range(3):
                if b"".join(map(self.get_token_bytes, tokens[start:])) == text.encode():
                    return tokens[start:]
        return []

    def render_chat(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: Any
    ) -> str:
        prompt = self.get_chat_format(bool(tools)).render(messages, tools, **variables)
        if not self.has_template:
            return prompt
        start, end = self._config.get("chat_frame", ("", ""))  # llama.cpp's BOS and EOS text
        return start + prompt.removeprefix(start).removesuffix(end) + end

    def encode_prompt(self, prompt: str, max_tokens: int) -> list[int]:
        """Encode a rendered `prompt`. A template has already added the special tokens."""
        return self.encode(prompt, max_tokens, add_special_tokens=not self.has_template)

    def encode_chat(self, messages: Sequence[Message], max_tokens: int) -> list[int]:
        """Render and encode `messages` with the template's default settings."""
        return self.encode_prompt(self.render_chat(messages), max_tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


class IncrementalDetokenizer:
    """Decodes tokens to text deltas, and never splits a character between deltas."""

    def __init__(
        self,
        codec: TextCodec,
        prefix_tokens: Sequence[int] = (),
        visible_markers: Collection[str] = (),
    ) -> None:
        """`prefix_tokens` are decoded as context, since some tokenizers drop a leading space.

        Special tokens are omitted, unless they are in `visible_markers`.
        """
        self._decode = codec.decode
        special_tokens = codec.special_ids.items() if visible_markers else ()
        self._markers = {token: text for token, text in special_tokens if text in visible_markers}
        self._window = [] if self._decode(prefix_tokens).endswith("\ufffd") else list(prefix_tokens)
        self._emitted_count, self._emitted_text = len(self._window), self._decode(self._window)

    def add_token(self, token: int) -> str:
        if token in self._markers:
            text_delta = self.get_pending_text() + self._markers[token]
            self._window, self._emitted_count, self._emitted_text = [], 0, ""
            return text_delta
        self._window.append(token)
        text_delta = self.get_pending_text()
        if not text_delta or text_delta.endswith("\ufffd"):
            return ""
        del self._window[: self._emitted_count]
        self._emitted_count, self._emitted_text = len(self._window), self._decode(self._window)
        return text_delta

    def get_pending_text(self) -> str:
        return self._decode(self._window)[len(self._emitted_text) :]
