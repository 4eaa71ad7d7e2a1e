"""A tiny model with scripted replies."""

from contextlib import contextmanager
from unittest import mock

import chat_templates as t
import tiny

from flashstream.checkpoint.convert import convert
from flashstream.generation.sampling import Sampler

SPECIAL_TOKENS = [
    *("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call|>", "<|python_tag|>"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|user|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|eom|>", "<arg_key>"),
    *("<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    *(t.DEEPSEEK_CALLS, t.to_deepseek_markers("|DSML|")),
]
END_TOKEN = 1


def create_marker_store(directory, family="llama", **sizes):
    """Convert a model whose tokenizer has the markers of tool calls and reasoning."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tiny.make_model(family, vocab_size=len(tokenizer), **sizes).save_pretrained(directory / "tiny")
    tokenizer.save_pretrained(directory / "tiny")
    convert(str(directory / "tiny"), directory / "store", "none")
    return directory / "store"


@contextmanager
def script_replies(model, template, *replies):
    """Make `model` generate each of `replies`, and yield the list of its prompts.

    If a grammar forbids a scripted token, sampling is unscripted from there on.
    """
    encode, sample = model.text.tokenizer.encode, Sampler.__call__
    script = [
        t for reply in replies for t in [*encode(reply, add_special_tokens=False).ids, END_TOKEN]
    ]

    def sample_scripted(sampler, logits, history):
        scripted_token = script.pop(0) if script else END_TOKEN
        if logits[scripted_token] > -1e29:
            return scripted_token
        script.clear()
        return sample(sampler, logits, history)

    def record_prompt(prompt, *arguments, **options):
        prompts.append(model.text.tokenizer.decode(prompt, skip_special_tokens=False))
        return create_sequence(prompt, *arguments, **options)

    prompts, create_sequence = [], model.create_sequence
    with (
        mock.patch.object(model, "create_sequence", record_prompt),
        mock.patch.object(Sampler, "__call__", sample_scripted),
        mock.patch.dict(model.text._config, chat_template=template),
    ):
        yield prompts
