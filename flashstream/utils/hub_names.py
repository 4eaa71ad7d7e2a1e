"""Parse a Hugging Face model name or URL."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

QUANTS = ("none", "q8", "q4")  # FlashStream's quantizations, as opposed to GGUF's
DEFAULT_GGUF_QUANT = "Q4_K_M"
_REPO = r"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]*)"
_TAG, _REVISION = r"(?::(?P<tag>\w[\w./+-]*))?", r"(?:@(?P<revision>[\w./+-]+))?"
_NAME_PATTERNS = (re.compile(_REPO + _TAG + _REVISION), re.compile(_REPO + _REVISION + _TAG))
_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/(?P<path>[^?#]*)\??(?P<query>[^#]*).*",
    re.IGNORECASE,
)
_FILE_PAGE = re.compile(r"(?:tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/]+)/?(?P<file>.*)")
_NON_MODEL_SECTIONS = ("datasets", "spaces", "collections", "docs", "blog", "papers")


class HubName(NamedTuple):
    repo: str  # owner/name. A short name has no owner.
    tag: str | None = None  # a quant, or a GGUF file's name
    revision: str | None = None  # a branch, a Git tag or a commit. None is the main branch.

    def __str__(self) -> str:
        tag, revision = self.tag and f":{self.tag}", self.revision and f"@{self.revision}"
        return f"{self.repo}{tag or ''}{revision or ''}"

    @property
    def short_name(self) -> str:
        return self.repo.rpartition("/")[2]


def _parse_url(path: str, query: str) -> HubName | None:
    parts = path.strip("/").split("/", 2)
    if parts[0] in _NON_MODEL_SECTIONS:
        return None
    if len(parts) < 3 or not (page := _FILE_PAGE.fullmatch(parts[2])):
        name, filename = _parse_plain_name("/".join(parts[:2])), ""
    else:
        name = _parse_plain_name(f"{parts[0]}/{parts[1]}@{unquote(page['revision'])}")
        filename = unquote(page["file"])
    filename = parse_qs(query).get("show_file_info", [filename])[0]
    return name._replace(tag=filename) if name and filename.lower().endswith(".gguf") else name


def _parse_plain_name(text: str) -> HubName | None:
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _NAME_PATTERNS)), None)
    if not match or match["repo"].lower().endswith(".gguf"):
        return None
    revision = None if match["revision"] == "main" else match["revision"]
    return HubName(match["repo"], match["tag"], revision)


def parse_hub_name(text: str) -> HubName | None:
    """Return None if `text` can only be a path."""
    if url := _URL.fullmatch(text.strip()):
        return _parse_url(url["path"], url["query"])
    is_windows_path = re.match(r"[A-Za-z]:", text)
    return None if is_windows_path else _parse_plain_name(text)
