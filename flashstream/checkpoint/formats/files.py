"""Identify a checkpoint's files in a directory, and read the small ones."""

import json
import os
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from flashstream.checkpoint.formats.tensor_index import get_submodel
from flashstream.errors import CheckpointError

MAX_JSON_BYTES = 100 << 20
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
BIN_INDEX = "pytorch_model.bin.index.json"
LAYOUTS = ((INDEX, SINGLE), (BIN_INDEX, "pytorch_model.bin"))
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
TOKENIZER, TEKKEN, TIKTOKEN = "tokenizer.json", "tekken.json", "tiktoken.model"
TEMPLATE, NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
# A store's key is made of these, in this order.
SMALL_FILES = (
    *("config.json", "generation_config.json"),
    *(TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *(TEMPLATE, "vocab.json", "merges.txt", "tokenizer.model", INDEX, "chat_template.json"),
)
TOKENIZER_FILES = sorted({*SMALL_FILES, TEKKEN} - {INDEX, "generation_config.json"})
_NUMBERED = re.compile(r"(.*)-(\d{1,6})-of-(0*\d{1,4})(\.\w+)")
_AUXILIARY = re.compile(r"^(\.|adapter|optimizer|consolidated|scheduler|training)|mmproj|imatrix")
# GGUF files that are published beside a model: its projector, statistics and drafting heads.
_SIDE_FILE = r"mmproj|imatrix|mtp|eagle3|dflash|dspark"
_SIDE_FILE_NAME = re.compile(rf"^(\.|adapter|({_SIDE_FILE})[-._])|mmproj", re.IGNORECASE)
_POSSIBLE_SIDE_FILE_NAME = re.compile(rf"(^|[-._/])({_SIDE_FILE})[-._/]", re.IGNORECASE)
# After the name of a quant, "imatrix" says how a model was quantised. Statistics may be named for
# the precision that they were computed from, which is 8 bits or more.
_QUANT_BITS = re.compile(r"(?<![a-z0-9])[it]?q([1-8])", re.IGNORECASE)
_BYTE_SPLIT_SUFFIX = re.compile(r"(?<=\.gguf)(\.part\d+(of\d+)?|-split-[a-z]+)$", re.IGNORECASE)


def require_file(path: Path) -> None:
    if not path.is_file():
        state = "a link whose target is missing" if path.is_symlink() else "missing"
        raise CheckpointError(f"{path} is {state}; download it again")
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is a Git LFS pointer; run `git lfs pull` to fetch it")


def require_small_file(path: Path) -> None:
    require_file(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or {} if the file does not exist."""
    if not os.path.lexists(path):
        return {}
    require_small_file(path)
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must contain a JSON object")
    return value


def find_standard_vocabulary_file(directory: Path) -> Path | None:
    """Return the file in `directory` that has the vocabulary, if any."""
    names = (TOKENIZER, TEKKEN, "tokenizer.model", "vocab.json", TIKTOKEN)
    paths = (directory / name for name in names)
    return next(filter(os.path.lexists, paths), None)


def list_named_templates(directory: Path) -> list[Path]:
    return sorted((directory / NAMED_TEMPLATES).glob("*.jinja"))


def list_unkeyed_files(directory: Path) -> list[Path]:
    """Return the tokenizer and template files that are not in `SMALL_FILES`."""
    vocabularies = filter(Path.is_file, [directory / TEKKEN, directory / TIKTOKEN])
    return [*vocabularies, *list_named_templates(directory)]


def _read_index(path: Path) -> dict[str, str]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{path} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
            raise CheckpointError(f"{path} points outside its directory, to {name!r}")
    return weight_map


def list_indexed_files(index: Path) -> list[str]:
    """Return the files in `index` that have any tensor of the text model."""
    files = _read_index(index)
    return sorted({f for name, f in files.items() if not get_submodel(name)} or {*files.values()})


def list_mtp_files(index: Path) -> list[str]:
    """Return the other files in `index` that have the optional multi-token prediction layers."""
    file_names = {f for name, f in _read_index(index).items() if get_submodel(name) == "mtp"}
    return sorted(file_names - set(list_indexed_files(index)))


def list_split_files(path: Path) -> list[Path]:
    """Return every path in the series `name-00001-of-00003.suffix`, existing or not."""
    match = _NUMBERED.fullmatch(path.name)
    if not match or not int(match[3]):
        return [path]
    numbers = (str(n + 1).zfill(len(match[2])) for n in range(int(match[3])))
    return [path.with_name(f"{match[1]}-{n}-of-{match[3]}{match[4]}") for n in numbers]


def _is_side_file(file_name: str) -> bool:
    is_imatrix = file_name.lower().endswith("imatrix.gguf") and not _QUANT_BITS.search(file_name)
    return is_imatrix or bool(_SIDE_FILE_NAME.search(file_name))


def find_gguf_models(names: Iterable[str]) -> list[str]:
    """Return the first file of each GGUF language model among `names`."""
    models = (Path(name) for name in names if name.lower().endswith(".gguf"))
    models = (path for path in models if not _is_side_file(path.name))
    return sorted({list_split_files(path)[0].as_posix() for path in models})


def find_byte_split_ggufs(names: Iterable[str]) -> list[str]:
    """Return the GGUF files that exist only as byte ranges, such as `m.gguf.part1of2`."""
    names = set(names)
    return find_gguf_models({_BYTE_SPLIT_SUFFIX.sub("", name) for name in names} - names)


def make_byte_split_error(gguf_name: str, location: object) -> CheckpointError:
    return CheckpointError(
        f"{gguf_name} in {location} is split into byte ranges (.part1of2 or -split-a), which must "
        "be concatenated into one local file first; do that, or name another GGUF file"
    )


def may_be_side_file(name: str) -> bool:
    if any(int(bits) < 8 for bits in _QUANT_BITS.findall(name)):
        name = name.lower().replace("imatrix", "")
    return bool(_POSSIBLE_SIDE_FILE_NAME.search(name))


def exclude_side_files(names: list[str]) -> list[str]:
    """Drop probable side files, such as `model-mtp-Q8_0.gguf`, unless none else remains."""
    return [name for name in names if not may_be_side_file(name)] or names


def is_gguf(path: Path) -> bool:
    """Check the suffix of `path` and then its magic number, as Ollama's files have no suffix."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


class WeightLayout(NamedTuple):
    file_names: list[str]  # relative to the directory; the caller reports any that is missing
    index_name: str | None = None  # of the index that lists them, if one does


def _group_weight_files(file_names: Iterable[str], single_name: str) -> list[list[str]]:
    """Return the candidate sets of weights: each numbered series, or else all the files."""
    stem, suffix = os.path.splitext(single_name)
    names = sorted(name for name in file_names if name.endswith(suffix) and "/" not in name)
    names = [name for name in names if name.startswith(f"{stem}-")] or names
    if not (numbered_names := [name for name in names if _NUMBERED.fullmatch(name)]):
        return [names] if names else []
    first_parts = sorted({list_split_files(Path(name))[0] for name in numbered_names})
    groups = [[part.name for part in list_split_files(first_part)] for first_part in first_parts]
    # Some checkpoints number their shards from 0.
    is_renumbered = len(groups) == 1 and len(numbered_names) >= len(groups[0])
    return [numbered_names] if is_renumbered else groups


def select_weight_layout(
    directory: Path, file_names: Collection[str], with_mtp: bool = True
) -> WeightLayout:
    """Choose the text model's weights among `file_names`, those of a directory or a repository.

    Only an index is read from `directory`. One that lists a missing file is stale, and ignored, if
    the files that it does not list hold exactly one complete set of weights.
    """

    def is_present(name: str) -> bool:
        return name in file_names or os.path.lexists(directory / name)

    has_pickles = any(fnmatchcase(name, "pytorch_model*.bin") for name in file_names)
    incomplete_layouts = []
    for index_name, single_name in LAYOUTS:
        if single_name in file_names:
            return WeightLayout([single_name])
        candidates = {name for name in file_names if not _AUXILIARY.search(name)}
        if has_pickles or index_name == BIN_INDEX:
            candidates = {name for name in candidates if name.startswith(Path(single_name).stem)}
        if index_name in file_names:
            index_path = directory / index_name
            required_names = list_indexed_files(index_path)
            if all(map(is_present, required_names)):
                optional_names = filter(is_present, list_mtp_files(index_path) if with_mtp else [])
                return WeightLayout([*required_names, *optional_names], index_name)
            incomplete_layouts.append(WeightLayout(required_names, index_name))
            if any(map(is_present, required_names)):  # only a numbered series can replace them
                candidates = set(filter(_NUMBERED.fullmatch, candidates))
            candidates -= set(_read_index(index_path).values())
        groups = _group_weight_files(candidates, single_name)
        complete_groups = [group for group in groups if all(map(is_present, group))]
        if len(complete_groups) > 1:
            first_names = " and ".join(group[0] for group in complete_groups)
            raise CheckpointError(
                f"{directory} has several sets of weights, starting with {first_names}; "
                "move all but one"
            )
        if complete_groups:
            return WeightLayout(complete_groups[0])
        incomplete_layouts += map(WeightLayout, groups)
    # Of the layouts that lack files, report the one that has the most.
    return max(
        incomplete_layouts,
        key=lambda layout: sum(map(is_present, layout.file_names)),
        default=WeightLayout([]),
    )


def _select_local_layout(directory: Path) -> WeightLayout:
    layout = select_weight_layout(directory, set(os.listdir(directory)))
    if not layout.file_names:
        raise CheckpointError(f"{directory} has no weights: {SINGLE} is missing; download it")
    return layout


def list_weight_files(directory: Path) -> list[Path]:
    return [directory / name for name in _select_local_layout(directory).file_names]


def read_weight_map(directory: Path) -> dict[str, str]:
    """Return each tensor's file name, or {} if `directory` has no current index."""
    index_name = _select_local_layout(directory).index_name
    return _read_index(directory / index_name) if index_name else {}
