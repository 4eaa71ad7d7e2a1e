"""Replace unpaired UTF-16 surrogates, which a client produces when it truncates a string."""

import re

_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Each match starts outside an escape sequence, so an escaped backslash is never misread.
_UP_TO_UNPAIRED_ESCAPE = re.compile(
    r"""((?: [^\\]++
           | \\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F]
           | \\(?!u[dD][89a-fA-F][0-9a-fA-F]{2}).?
        )*+)
        (\\u....)?""",
    re.VERBOSE | re.DOTALL,
)


def replace_surrogates(text: str) -> str:
    """Join each surrogate pair, and replace each unpaired surrogate with U+FFFD."""
    if not _SURROGATE.search(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def replace_surrogate_escapes(json_text: str) -> str:
    """Replace each escape sequence of an unpaired surrogate with that of U+FFFD."""
    if "\\ud" not in json_text and "\\uD" not in json_text:
        return json_text
    return _UP_TO_UNPAIRED_ESCAPE.sub(
        lambda match: match[1] + r"\ufffd" if match[2] else match[1], json_text
    )
