"""Read a checkpoint directory's tokenizer, chat templates, end tokens and generation defaults."""

import os
from pathlib import Path
from typing import Any

from flashstream.checkpoint.formats import files
from flashstream.checkpoint.formats.files import read_json, require_file
from flashstream.checkpoint.tokenizer.auto_tokenizer import build_tokenizer
from flashstream.checkpoint.tokenizer.deepseek_template import get_fallback_templates
from flashstream.checkpoint.tokenizer.generation_defaults import parse_generation_config
from flashstream.checkpoint.tokenizer.tokenizer_files import COMPAT_DIRECTORY, uses_compat_directory
from flashstream.errors import CheckpointError


def _read_text(path: Path) -> str:
    require_file(path)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise CheckpointError(f"{path} is not UTF-8: {error}") from error


def _read_templates(directory: Path) -> dict[str, str]:
    """Return templates by name. As in transformers, template files override the JSON settings."""
    paths = {path.stem: path for path in files.list_named_templates(directory)}
    if os.path.lexists(directory / files.TEMPLATE):
        paths = {"default": directory / files.TEMPLATE, **paths}
    config_path = directory / "tokenizer_config.json"
    value = read_json(config_path).get("chat_template")
    if paths:
        return {name: _read_text(path) for name, path in paths.items()}
    if not value:
        config_path = directory / "chat_template.json"
        value = read_json(config_path).get("chat_template") or {}
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {str(item.get("name")): item.get("template") for item in value}
    templates = value if isinstance(value, dict) else {"default": value}
    if not all(isinstance(template, str) for template in templates.values()):
        raise CheckpointError(
            f"{config_path}: chat_template must be a string or a list of named templates"
        )
    return templates


def build_template_config(templates: dict[str, str]) -> dict[str, Any]:
    """If there is no default template, use `tool_use` for every chat, as llama.cpp does."""
    return {
        "chat_template": templates.get("default") or templates.get("tool_use"),
        "chat_templates": {name: text for name, text in templates.items() if name != "default"},
    }


def read_text_config(
    directory: Path, config: dict[str, Any]
) -> tuple[bytes | None, dict[str, Any]]:
    """Return the tokenizer's JSON, if any, and the manifest's `text` entry."""
    templates, path = _read_templates(directory), directory / "generation_config.json"
    if not templates and uses_compat_directory(directory):
        templates = _read_templates(directory / COMPAT_DIRECTORY)
    generation = read_json(path)
    if not path.exists():  # older checkpoints keep these settings with the model's
        path, generation = directory / "config.json", dict(config.get("text_config") or {})
        generation |= {name: value for name, value in config.items() if value is not None}
    defaults = parse_generation_config(generation, str(path))
    tokenizer, settings = build_tokenizer(directory)
    if not templates and settings.get("generated_template"):
        templates = {"default": settings["generated_template"]}
    sources = (config, config.get("text_config") or {}, generation, settings)
    eos_values = [source.get("eos_token_id") for source in sources]
    end_tokens = [
        token for eos in eos_values for token in (eos if isinstance(eos, list) else [eos])
    ]
    return tokenizer, {
        **build_template_config(templates or get_fallback_templates(config.get("model_type"))),
        "special_tokens": settings.get("special_tokens", {}),
        "split_special_tokens": settings.get("split_special_tokens", False),
        "end_tokens": sorted({token for token in end_tokens if isinstance(token, int)}),
        **defaults.to_manifest(),
    }
