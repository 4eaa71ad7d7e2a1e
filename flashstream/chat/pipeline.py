"""From a prompt to the choices that answer it: template, tokens, grammar and reply format."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from flashstream.chat.choice import Choice, ReplyFormat
from flashstream.chat.request import THINKING_SWITCHES, ChatPrompt, GenerationOptions
from flashstream.errors import RequestError
from flashstream.generation.agent_turn import AgentTurn
from flashstream.model import Model
from flashstream.text.reply_parser import create_splitter

if TYPE_CHECKING:
    from flashstream.grammar.matcher import GrammarBackend, GrammarMatcher

_PROMPT_SUFFIX_LENGTH = 256  # characters, enough to show whether the prompt opens reasoning


@dataclass
class ChatPipeline:
    """Creates choices. The caller runs their sequences on the engine, and collects their deltas."""

    model: Model
    reserve_grammar_memory: Callable[[int], None]  # gets the matcher process's total bytes
    exit_stack: ExitStack  # stops the matcher process

    @cached_property
    def _grammar_backend(self) -> "GrammarBackend":
        from flashstream.grammar.matcher import GrammarBackend

        sequence_count = self.model.plan.options.sequences
        codec, vocab_size = self.model.text, self.model.decoder.architecture.vocab_size
        backend = GrammarBackend(codec, vocab_size, sequence_count, self.reserve_grammar_memory)
        self.exit_stack.callback(backend.close)
        return backend

    def _compile_grammar(
        self, options: GenerationOptions, source: str | None = None
    ) -> "GrammarMatcher | None":
        """Compile the Lark `source`, or by default the grammar of `options.answer_schema`."""
        if source is None and options.answer_schema is not None:
            from flashstream.grammar.reply_grammar import build_answer_grammar

            source = build_answer_grammar(options.answer_schema)
        if source is None:
            return None
        if options.ignore_eos:
            error_message = "a schema ends with an end token, which ignore_eos skips"
            raise RequestError(error_message, "ignore_eos")
        param = "tools" if options.answer_schema is None else "response_format"
        return self._grammar_backend.compile_grammar(source, param)

    def _create_choices(
        self,
        prompts: Iterable[Sequence[int]],
        options: GenerationOptions,
        reply_format: ReplyFormat,
        grammar: "GrammarMatcher | None",
    ) -> list[Choice]:
        choices: list[Choice] = []
        for tokens in prompts:
            for offset in range(options.choices_per_prompt):
                sampling = dict(options.sampling)
                if offset and sampling.get("seed") is not None:
                    sampling["seed"] = (sampling["seed"] + offset) % 2**64
                sequence = self.model.create_sequence(
                    tokens, options.max_tokens, options.ignore_eos, **sampling
                )
                matcher = grammar.copy() if grammar else None
                choices.append(Choice(len(choices), sequence, options, reply_format, matcher))
        return choices

    def start_completion(
        self, prompts: Sequence[str | Sequence[int]], options: GenerationOptions
    ) -> list[Choice]:
        """Continue each text or token list in `prompts`. Choices are ordered by prompt."""
        model, grammar = self.model, self._compile_grammar(options)
        token_lists = (
            model.text.encode(prompt, model.context) if isinstance(prompt, str) else prompt
            for prompt in prompts
        )
        return self._create_choices(token_lists, options, ReplyFormat(model.codec), grammar)

    def render_prompt(self, chat: ChatPrompt, has_answer_schema: bool = False) -> str:
        """Apply the chat template, and skip the reasoning if the reply may have none."""
        codec, variables = self.model.text, dict(chat.template_variables)
        if chat.thinking is not None and not THINKING_SWITCHES & variables.keys():
            variables["enable_thinking"] = chat.thinking
        if variables.get("enable_thinking") is False:
            variables["reasoning_effort"] = "none"
        is_json_only = has_answer_schema and not chat.tools
        is_effort_none = variables.get("reasoning_effort") == "none"
        skips_reasoning = is_json_only or chat.is_call_required or is_effort_none
        if skips_reasoning:
            variables["enable_thinking"] = False
        prompt = codec.render_chat(chat.messages, chat.tools, **variables)
        dialect = codec.get_chat_format(bool(chat.tools)).dialect
        if is_json_only or chat.reply_prefix:
            return prompt + dialect.get_answer_prefix(prompt) + chat.reply_prefix
        return prompt + dialect.get_reasoning_closer(prompt) if skips_reasoning else prompt

    def start_chat(self, chat: ChatPrompt, options: GenerationOptions) -> list[Choice]:
        codec, schema, source = self.model.text, options.answer_schema, None
        chat_format = codec.get_chat_format(bool(chat.tools))
        prompt = self.render_prompt(chat, schema is not None)
        tokens = codec.encode_prompt(prompt, self.model.context)
        reply_format = ReplyFormat(
            codec,
            chat_format.dialect,
            continues_prompt=bool(chat.reply_prefix) or not codec.has_template,
            max_calls=None if chat.allows_parallel_calls else 1,
            streams_calls=chat.streams_calls,
            max_reasoning_tokens=chat.max_reasoning_tokens,
        )
        if chat.tools:
            from flashstream.chat import constraints

            source = constraints.build_tools_grammar(chat, schema, codec, prompt)
            tools = constraints.create_tool_specs(chat)
            reply_format.tools = {tool.name: tool.parameters for tool in tools}
            reply_format.call_separator = chat_format.call_separator
            validate_call = constraints.create_call_validator(chat, self._grammar_backend)
            reply_format.validate_call = validate_call
        if chat.tools or schema is None:
            suffix = prompt[-_PROMPT_SUFFIX_LENGTH:]
            reply_format.create_splitter = partial(
                create_splitter, chat_format.dialect, suffix, reply_format.tools
            )
        grammar = self._compile_grammar(options, source)
        choices = self._create_choices([tokens], options, reply_format, grammar)
        for choice in choices if chat.tools else ():
            choice.sequence.turn = AgentTurn(chat.messages[-1]["role"] != "tool", len(tokens))
        return choices
