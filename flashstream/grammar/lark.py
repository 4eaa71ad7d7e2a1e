"""Build a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable

from flashstream.errors import RequestError
from flashstream.grammar.schema_limits import check_schema
from flashstream.text.json_schema import Schema

ANY_TEXT, SPACE = "ANY_TEXT", "SPACE"
MAX_CHARACTERS = 4 << 20
# Whitespace is bounded here and in JSON, or a model could fill its context with it.
_TERMINALS = f"{ANY_TEXT}: /(?s:.+)/\n{SPACE}: /[ \\n]{{1,8}}/"
# By the request parameter that has the schema. Chat templates render a call on one line.
_WHITESPACE_OPTIONS = {
    "tools": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"},
    "response_format": {"whitespace_pattern": r"[ \n\t]{1,24}"},
}


def quote_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def quote_regex(regex: str) -> str:
    """Delimit `regex`, and escape the slashes and line breaks that would terminate it."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]", lambda match: escapes.get(match[0], match[0]), regex) + "/"


def join_alternatives(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def build_json_expression(schema: Schema, param: str) -> str:
    """Return an expression for JSON that matches `schema`, from the request parameter `param`."""
    check_schema(schema, param)
    return f"%json {json.dumps({**schema, 'x-guidance': _WHITESPACE_OPTIONS[param]})}"


class LarkBuilder:
    """Collects deduplicated rules. Each method returns an expression for use in other rules."""

    def __init__(self, special_ids: dict[int, str]) -> None:
        self._ids_by_marker = {marker: token for token, marker in special_ids.items()}
        longest_first = sorted(self._ids_by_marker, key=len, reverse=True)
        self._special_token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._symbols: dict[tuple[str, str, str], str] = {}
        self._character_count = 0

    def _define_symbol(self, prefix: str, options: str, body: str) -> str:
        key = (prefix, options, body)
        if key not in self._symbols:
            self._character_count += len(body)
            if self._character_count > MAX_CHARACTERS:
                message = f"the grammar for tools exceeds the limit of {MAX_CHARACTERS >> 20} MiB"
                raise RequestError(f"{message}; send fewer tools or smaller schemas", "tools")
            self._symbols[key] = f"{prefix}_{len(self._symbols)}"
        return self._symbols[key]

    def add_rule(self, body: str, lazy: bool = False) -> str:
        """Define a rule. A `lazy` rule is a single lexeme with the shortest possible match."""
        return self._define_symbol("rule", "[lazy]" if lazy else "", body)

    def add_alternatives(self, expressions: Iterable[str]) -> str:
        return self.add_rule(join_alternatives(expressions))

    def add_json_rule(self, schema: Schema, param: str = "tools") -> str:
        return self.add_rule(build_json_expression(schema, param))

    def is_special(self, marker: str) -> bool:
        return marker in self._ids_by_marker

    def match_marker(self, marker: str) -> str:
        """Match the fixed text `marker`, with its special tokens matched by id."""
        terms = [
            f"<[{self._ids_by_marker[part]}]>" if self.is_special(part) else quote_literal(part)
            for part in filter(None, self._special_token.split(marker))
        ]
        return f"({' '.join(terms)})" if len(terms) > 1 else "".join(terms) or '""'

    def match_until(self, marker: str, lexeme: str = "/(?s:.*)/") -> str:
        """Match `lexeme`, then the first `marker`, either as special tokens or as plain text."""
        as_text = self.add_rule(f"{lexeme} {quote_literal(marker)}", lazy=True)
        if not (token := self._special_token.search(marker)):
            return as_text
        head = self._define_symbol("TEXT", "", f"{lexeme} {quote_literal(marker[: token.start()])}")
        return join_alternatives([as_text, f"{head} {self.match_marker(marker[token.start() :])}"])

    def build_source(self, start: str) -> str:
        rules = [f"{name}{options}: {body}" for (_, options, body), name in self._symbols.items()]
        return "\n".join([f"start: {start}", *rules, _TERMINALS])
