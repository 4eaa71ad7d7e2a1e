"""Combine a checkpoint's tokenizer files into one tokenizer.json, with transformers.

Unless transformers is already imported, it runs in a subprocess: it would import torch, and its
memory would stay allocated for the rest of the conversion.
"""

import codecs
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from flashstream.checkpoint.formats import files
from flashstream.checkpoint.tokenizer import merges
from flashstream.checkpoint.tokenizer.kimi import build_kimi_tokenizer, is_kimi_tokenizer
from flashstream.checkpoint.tokenizer.tokenizer_files import (
    TOKENIZER_CONFIG,
    find_vocabulary_file,
    resolve_tokenizer_file,
    uses_compat_directory,
)
from flashstream.errors import CheckpointError
from flashstream.utils.subprocesses import describe_abnormal_exit

# The tokenizer's JSON, and the settings that it cannot hold.
BuiltTokenizer = tuple[bytes, dict[str, Any]]
# Gemma 4, GLM and Muse-Glimmer end a turn with these, though config.json may not list them.
_END_OF_TURN_TOKENS = ("<turn|>", "<|tool_response>", "<|observation|>", "<|eot|>")
_IGNORE_MERGES = re.compile(rb'"ignore_merges"\s*:\s*true')


def _load_tekken(directory: Path) -> Any:
    """Bypass AutoTokenizer, whose mistral-common object has no JSON and no template."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(directory / files.TEKKEN))
    tokenizer.add_bos_token = True  # as mistral-common does
    return tokenizer


def _load_pretrained(directory: Path) -> Any:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    # Only these settings select a tokenizer, and transformers might reject the others.
    settings = files.read_json(directory / "config.json")
    selectors = {name: settings[name] for name in ("tokenizer_class",) if name in settings}
    model_type = settings["model_type"]
    is_known = model_type in CONFIG_MAPPING  # Kimi K2's is not
    config = (CONFIG_MAPPING[model_type] if is_known else PreTrainedConfig)(**selectors)
    # transformers prefers tekken.json, whose pattern some copies in tokenizer.json got wrong.
    options = {"fix_mistral_regex": True} if (directory / files.TEKKEN).exists() else {}
    return AutoTokenizer.from_pretrained(
        directory, config=config, trust_remote_code=False, local_files_only=True, **options
    )


def _build_in_process(directory: Path) -> BuiltTokenizer:
    is_tekken_only = find_vocabulary_file(directory) == directory / files.TEKKEN
    tokenizer = _load_tekken(directory) if is_tekken_only else _load_pretrained(directory)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} cannot be saved as a {files.TOKENIZER}")
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    special_tokens = tokenizer.special_tokens_map.items()
    added_tokens = tokenizer.get_added_vocab()
    settings = {
        "special_tokens": {name: token for name, token in special_tokens if isinstance(token, str)},
        "eos_token_id": [tokenizer.eos_token_id, *map(added_tokens.get, _END_OF_TURN_TOKENS)],
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "generated_template": tokenizer.chat_template if is_tekken_only else None,
    }
    return backend.to_str().encode(), settings


def _build_in_subprocess(directory: Path) -> BuiltTokenizer:
    child = subprocess.run(
        [sys.executable, "-P", "-X", "utf8", "-m", __name__, directory],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env={**os.environ, "TRANSFORMERS_VERBOSITY": "error"},
    )
    if cause := describe_abnormal_exit(child.returncode):
        raise MemoryError(f"transformers was killed by {cause}")
    if child.returncode:
        raise ValueError(child.stderr.decode(errors="replace").strip())
    settings, _, tokenizer = child.stdout.partition(b"\n")
    return tokenizer, json.loads(settings)


def _copy_for_transformers(directory: Path, copy_directory: Path) -> None:
    """Copy without byte order marks, which transformers rejects, and with only the first merge."""
    for name in files.TOKENIZER_FILES:
        if os.path.lexists(path := resolve_tokenizer_file(directory, name)):
            files.require_small_file(path)
            data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
            content = merges.keep_first_merge(data) if name == files.TOKENIZER else data
            (copy_directory / name).write_bytes(content)
    if uses_compat_directory(directory):  # whose tokenizer.json is complete, and needs no class
        settings = files.read_json(resolve_tokenizer_file(directory, TOKENIZER_CONFIG))
        settings.pop("auto_map", None)
        settings["tokenizer_class"] = "TokenizersBackend"
        (copy_directory / TOKENIZER_CONFIG).write_text(json.dumps(settings))


def _restore_merges(tokenizer: bytes, original_path: Path) -> bytes:
    """Restore the original merges, and `ignore_merges`, which transformers' model classes drop."""
    document = json.loads(tokenizer)
    model = document["model"]
    if len(model.get("merges", [])) != 1:
        return tokenizer  # transformers did not use the file's merges
    vocabulary, prefix = model["vocab"], model["continuing_subword_prefix"] or ""

    def check_merge(merge: merges.Merge) -> merges.Merge:
        left, right = merge
        for token in (left, right, left + right[len(prefix) :]):
            if token not in vocabulary:
                raise ValueError(f"a merge needs {token!r:.80}, which is not in the vocabulary")
        return merge

    original_json = original_path.read_bytes()
    checked_merges = map(check_merge, merges.read_merges(original_json))
    model["ignore_merges"] |= bool(_IGNORE_MERGES.search(original_json))
    return merges.serialize_with_merges(document, checked_merges)


def build_tokenizer(directory: Path) -> tuple[bytes | None, dict[str, Any]]:
    if is_kimi_tokenizer(directory):
        return build_kimi_tokenizer(directory)
    if not (vocabulary_path := find_vocabulary_file(directory)):
        return None, {}
    if vocabulary_path.name == files.TIKTOKEN:
        raise CheckpointError(
            f"{vocabulary_path} has no pre-tokenizer pattern, and only Kimi's is built in. "
            f"Add a {files.TOKENIZER}, or convert a GGUF file of the model"
        )
    # Validate these first, since transformers' error would not name the file.
    for name in ("special_tokens_map.json", "added_tokens.json"):
        files.read_json(resolve_tokenizer_file(directory, name))
    build = _build_in_process if "transformers" in sys.modules else _build_in_subprocess
    try:
        with tempfile.TemporaryDirectory() as copy_directory:
            _copy_for_transformers(directory, Path(copy_directory))
            tokenizer, settings = build(Path(copy_directory))
        if vocabulary_path.name == files.TOKENIZER:
            tokenizer = _restore_merges(tokenizer, vocabulary_path)
        return tokenizer, settings
    except CheckpointError:
        raise
    except Exception as error:  # neither library raises anything more specific
        if "trust_remote_code" in str(error):
            raise CheckpointError(
                f"{vocabulary_path.with_name(TOKENIZER_CONFIG)}: auto_map requires the "
                "checkpoint's code, which is never run"
            ) from error
        raise CheckpointError(f"cannot load the tokenizer ({vocabulary_path}): {error}") from error


def _main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # makes torch appear not installed
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    try:
        tokenizer, settings = _build_in_process(Path(sys.argv[1]))
    except Exception as error:
        sys.exit(str(error))
    output.writelines([json.dumps(settings).encode(), b"\n", tokenizer])
    output.flush()


if __name__ == "__main__":
    _main()
