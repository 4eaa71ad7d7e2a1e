"""Select the files of a repository that a model name refers to."""

import re
from collections.abc import Collection
from pathlib import Path

from flashstream.checkpoint.formats import files
from flashstream.checkpoint.tokenizer.tokenizer_files import COMPAT_FILES
from flashstream.errors import CheckpointError
from flashstream.utils.hub_names import DEFAULT_GGUF_QUANT, HubName

_VARIANT = r"(UD|i1)[-._]"  # a prefix that marks a variant of a quant
_IMATRIX = r"[-._]imat(?:rix)?"  # a suffix that does the same
_ENDING = rf"(?:{_IMATRIX})?(-\d+-of-\d+)?\.gguf"
_QUANT = rf"(?:^|[-._/])((?:{_VARIANT})?(?:[IT]?Q\d\w*|(?:MX|NV)FP4\w*|B?FP?(?:16|32))){_ENDING}$"
_WEIGHT_FILE = re.compile(r"(model[^/]*\.safetensors|pytorch_model[^/]*\.bin)(\.index\.json)?")


def match_tag(names: list[str], tag: str) -> list[str]:
    """Return the `names` that end in `tag`, preferring a full name, then Q4_K_M, then UD-Q4_K_M."""
    ending = rf"{re.escape(tag)}({_ENDING})?$"

    def filter_names(pattern: str, candidates: list[str]) -> list[str]:
        return [name for name in candidates if re.search(pattern, name, re.IGNORECASE)]

    matches = files.exclude_side_files(filter_names(rf"(^|[-._/]){ending}", names))
    variants = filter_names(rf"(^|[-._/]){_VARIANT}{ending}|{re.escape(tag)}{_IMATRIX}", matches)
    return filter_names(f"^{ending}", names) or [n for n in matches if n not in variants] or matches


def get_tag(file: str, names: list[str]) -> str:
    """Return the quant that identifies `file` uniquely among `names`, or else `file` itself."""
    match = re.search(_QUANT, file, re.IGNORECASE)
    return match[1] if match and match_tag(names, match[1]) == [file] else file


def list_gguf_parts(gguf: str) -> list[str]:
    return [part.as_posix() for part in files.list_split_files(Path(gguf))]


def choose_gguf(name: HubName, file_names: Collection[str]) -> str:
    """Return the first part of the GGUF file that `name` stands for."""
    byte_split = files.find_byte_split_ggufs(file_names)
    if not (ggufs := sorted([*files.find_gguf_models(file_names), *byte_split])):
        kinds = "GGUF files" if name.tag else "weights as safetensors, pytorch_model.bin or GGUF"
        raise CheckpointError(f"{name.repo} has no {kinds}")
    tag = next((gguf for gguf in ggufs if name.tag in list_gguf_parts(gguf)), None)
    models = files.exclude_side_files(ggufs)
    chosen = files.find_byte_split_ggufs({name.tag or ""} & {*file_names})
    chosen = chosen or match_tag(ggufs, tag or name.tag or DEFAULT_GGUF_QUANT)
    if len(models) == 1 and not name.tag:
        chosen = models
    if len(chosen) != 1:
        tags = [get_tag(gguf, ggufs) for gguf in chosen or ggufs]
        raise CheckpointError(
            f"choose one of the GGUF files of {name.repo}, as in {name.repo}:{tags[0]}: "
            + ", ".join(tags)
        )
    if chosen[0] in byte_split:
        raise files.make_byte_split_error(chosen[0], name.repo)
    return chosen[0]


def has_checkpoint(name: HubName, file_names: Collection[str]) -> bool:
    """Return whether to use the transformers checkpoint. A GGUF repository often has a stub."""
    has_weights = any(_WEIGHT_FILE.fullmatch(file) for file in file_names)
    prefers_gguf = "gguf" in name.repo.lower() and files.find_gguf_models(file_names)
    return "config.json" in file_names and has_weights and not prefers_gguf


def select_small_files(file_names: Collection[str]) -> list[str]:
    names = {*files.SMALL_FILES, *COMPAT_FILES, files.TEKKEN, files.TIKTOKEN, files.BIN_INDEX}
    templates = re.compile(rf"{files.NAMED_TEMPLATES}/[^/]+\.jinja")
    return [file for file in file_names if file in names or templates.fullmatch(file)]
