"""A GGUF file's tokenizer, chat templates and sampling defaults."""

from collections.abc import Iterator
from typing import Any

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from flashstream.checkpoint.gguf.added_tokens import find_added_tokens
from flashstream.checkpoint.settings import Settings
from flashstream.checkpoint.tokenizer import bpe
from flashstream.checkpoint.tokenizer.deepseek_template import get_fallback_templates
from flashstream.checkpoint.tokenizer.generation_defaults import parse_gguf_defaults
from flashstream.checkpoint.tokenizer.merges import Merge
from flashstream.checkpoint.tokenizer.text_config import build_template_config
from flashstream.errors import CheckpointError
from flashstream.text.pretokenizers import PRE_TOKENIZERS, PreTokenizerSpec

BYTE_LEVEL, SENTENCEPIECE, GEMMA4 = "gpt2", "llama", "gemma4"
_TEMPLATE = "tokenizer.chat_template"


def _parse_merges(merges: list[str], vocabulary: dict[str, int]) -> Iterator[Merge]:
    for merge in dict.fromkeys(merges):  # the first of two equal ones counts
        rest_of_left, _, right = merge[1:].partition(" ")
        left = merge[:1] + rest_of_left
        if left in vocabulary and right in vocabulary and left + right in vocabulary:
            yield left, right


def _get_pre_tokenizer_spec(settings: Settings) -> PreTokenizerSpec:
    name = str(settings.get("pre") or "default")
    if name not in PRE_TOKENIZERS:
        raise CheckpointError(
            f"{settings.origin}: the pre-tokenizer {name!r:.80} is not supported. Supported: "
            f"{', '.join(sorted(PRE_TOKENIZERS))}"
        )
    return PRE_TOKENIZERS[name]


def _build_normalizers(settings: Settings, default_nfc: bool = False) -> list[Any]:
    is_enabled = {
        normalizers.NFC: settings.get_bool("normalizer.nfc", default_nfc),
        normalizers.Lowercase: settings.get_bool("normalizer.lowercase", False),
        normalizers.StripAccents: settings.get_bool("normalizer.strip_accents", False),
    }
    return [normalizer() for normalizer in is_enabled if is_enabled[normalizer]]


def _build_sentencepiece(settings: Settings, space_prefix: bool) -> Tokenizer:
    tokenizer, steps = Tokenizer(BPE(byte_fallback=True)), _build_normalizers(settings)
    prepend_scheme = settings.get("metaspace.prepend_scheme")
    if prepend_scheme is None or (settings.values["model"] == SENTENCEPIECE and not space_prefix):
        steps += [normalizers.Prepend("▁")] * space_prefix + [normalizers.Replace(" ", "▁")]
    elif prepend_scheme in ("always", "first", "never"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme, split=False)
        space_prefix = prepend_scheme != "never"
    else:
        raise settings.make_unsupported_error("metaspace.prepend_scheme")
    tokenizer.normalizer = normalizers.Sequence(steps)
    decode_steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(decode_steps + [decoders.Strip(" ", 1, 0)] * space_prefix)
    return tokenizer


def _read_token_roles(settings: Settings, token_types: list[int]) -> dict[str, int]:
    """Return the token id of each role. llama.cpp ignores an id outside the vocabulary."""
    named = {
        name.removesuffix("_token_id"): token_id
        for name, token_id in settings.values.items()
        if name.endswith("_token_id") and type(token_id) is int and 0 <= token_id < len(token_types)
    }
    if settings.values["model"] == SENTENCEPIECE:
        return {"bos": 1, "eos": 2} | named
    # Its other default is Falcon's end token, which in most vocabularies is a comma.
    return {"bos": 11, "eos": 11} | named if token_types[11:12] == [TokenType.CONTROL] else named


def _build_post_processor(tokens: list[str], added: dict[str, int]) -> TemplateProcessing:
    """Put `bos` before a text and `eos` after it, if they are in `added`."""
    template = [item for item in ("bos", "$A", "eos") if item == "$A" or item in added]
    special = [{"id": role, "ids": [n], "tokens": [tokens[n]]} for role, n in added.items()]
    return TemplateProcessing(template, special_tokens=special)


def _build_tokenizer(settings: Settings) -> tuple[bytes, dict[str, Any]]:
    model = settings.values["model"]
    tokens = [token or f"[EMPTY_{n}]" for n, token in enumerate(settings.values["tokens"])]
    token_types = settings.get("token_type") or [TokenType.NORMAL] * len(tokens)
    vocabulary: dict[str, int] = {}
    for token_id, token in enumerate(tokens):
        vocabulary.setdefault(token, token_id)
    roles = _read_token_roles(settings, token_types)
    added_tokens = find_added_tokens(vocabulary, token_types, roles)
    if model == SENTENCEPIECE:
        tokenizer = _build_sentencepiece(settings, settings.get_bool("add_space_prefix", True))
        adds_bos = settings.get_bool("add_bos_token", True)
    elif GEMMA4 in (model, settings.get("pre")):
        tokenizer = _build_sentencepiece(settings, space_prefix=False)
        if not tokenizer.pre_tokenizer:
            tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        adds_bos = model == GEMMA4 or settings.get_bool("add_bos_token", False)
    else:
        spec = _get_pre_tokenizer_spec(settings)
        tokenizer = bpe.build_byte_level_tokenizer(spec, added_tokens)
        adds_bos = settings.get_bool("add_bos_token", spec.add_bos_token)
        tokenizer.normalizer = normalizers.Sequence(_build_normalizers(settings, spec.nfc))
    if model == SENTENCEPIECE:
        merges = bpe.derive_merges(settings.get("scores") or [0] * len(tokens), vocabulary)
    else:
        merges = _parse_merges(settings.values["merges"], vocabulary)
    adds = {"bos": adds_bos, "eos": settings.get_bool("add_eos_token", False)}
    added = {role: roles[role] for role in adds if adds[role] and role in roles}
    if added:
        tokenizer.post_processor = _build_post_processor(tokens, added)
    names = {role: tokens[roles[role]] for role in adds if role in roles}
    return bpe.serialize_tokenizer(tokenizer, vocabulary, merges, added_tokens), {
        "special_tokens": {f"{role}_token": name for role, name in names.items()},
        "end_tokens": added_tokens.end_tokens,
        # llama.cpp adds them to a chat too, whether or not its template does.
        "chat_frame": [
            names[role] if role in added and names[role] in added_tokens.special else ""
            for role in adds
        ],
        "strip_after": added_tokens.get_rstrip_tokens(str(settings.get("general.name"))),
    }


def read_vocabulary(header: dict[str, Any], origin: str) -> tuple[bytes | None, dict[str, Any]]:
    settings = Settings({k.removeprefix("tokenizer.ggml."): v for k, v in header.items()}, origin)
    templates = {
        name.removeprefix(_TEMPLATE).removeprefix(".") or "default": text
        for name, text in header.items()
        if f"{name}.".startswith(f"{_TEMPLATE}.") and isinstance(text, str)
    }
    defaults = parse_gguf_defaults(header, origin)
    templates = templates or get_fallback_templates(header.get("general.architecture"))
    no_tokens: dict[str, Any] = {"special_tokens": {}, "end_tokens": []}
    setup = build_template_config(templates) | no_tokens | defaults.to_manifest()
    if "tokens" not in settings:
        return None, setup
    if (model := settings.get("model")) not in (BYTE_LEVEL, SENTENCEPIECE, GEMMA4):
        raise settings.make_unsupported_error("tokenizer.ggml.model", model)
    try:
        tokenizer, token_setup = _build_tokenizer(settings)
    except (LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{origin}: its tokenizer is corrupt: {error!r:.200}") from error
    return tokenizer, setup | token_setup
