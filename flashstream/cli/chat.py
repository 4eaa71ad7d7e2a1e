"""The conversation loop."""

import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from flashstream.chat.answer import Answer
from flashstream.chat.chat_model import ChatModel
from flashstream.cli.conversation import Conversation
from flashstream.cli.options import GenerationFlags
from flashstream.cli.piped_input import read_lines
from flashstream.errors import FlashStreamError
from flashstream.systems import machine
from flashstream.utils.paths import expand_user_path
from flashstream.utils.sizes import format_size
from flashstream.utils.terminal import ProgressBar, print_dimmed, print_note, print_output

HELP = """/save FILE  write the conversation, as JSON
/load FILE  go on with a saved one
/reset      start again, with the same system message
/stats      speed, memory and how full the context is
/think off  answer without reasoning first; /think on, or /think for the template's way
/bye        leave; so do /exit and Ctrl-D
/help       this list; write //help to send "/help" as a message
Alt-Enter, or a backslash before Enter, starts a new line. Pasted lines stay together."""
COMMANDS = ("/save", "/load", "/reset", "/stats", "/think", "/help")
EXIT_COMMANDS = ("/bye", "/exit")
_COMMAND_LIKE = re.compile(r"/+[A-Za-z?][\w-]*")  # but not a path such as /etc/hosts or /a.txt


def format_banner(model: ChatModel) -> str:
    gpu, budget = model.plan.gpu, model.budget
    gpu_memory = f" and {format_size(gpu.vram_bytes)} of the {gpu.name}'s" if gpu else ""
    if gpu and gpu.is_integrated:
        budget, gpu_memory = gpu.vram_bytes, f" shared with the {gpu.name}"
    return (
        f"{model.info['name']} ({model.info['quant']}, {format_size(model.weight_bytes)}) in "
        f"{format_size(budget)} of memory{gpu_memory}, {model.threads} threads, "
        f"context {model.context:,} tokens; {model.mode}; drafts: {model.drafting}"
    )


def warn_about_missing_template(model: ChatModel) -> None:
    if not model.text.has_template:
        print_note("This model has no chat template, so it continues the text as it is.")


def format_answer_stats(answer: Answer) -> str:
    stats = answer.stats
    return (
        f"[{len(answer.token_ids)} tokens, {stats.decode_tok_s:.1f} tok/s, "
        f"{stats.read_bytes_per_token / 1e6:.1f} MB read per token, "
        f"cache hit rate {stats.hit_rate:.0%}]"
    )


@contextmanager
def _open_display(markdown: bool) -> Iterator[Callable[[str], None]]:
    if markdown:
        from flashstream.cli.markdown import MarkdownStream, disable_echo

        with disable_echo(), closing(MarkdownStream()) as stream:
            yield stream
    else:
        yield print_output
        print_output("\n")


def show_answer(
    answer: Answer, bar: ProgressBar, interrupts: list[bool], markdown: bool = False
) -> None:
    reasoning_length = text_length = 0  # the characters printed so far
    is_in_reasoning = False
    with _open_display(markdown) as write, answer, bar:
        for text_delta in answer:
            bar.close()
            # Reasoning that lacked its opening tag has been shown already, as part of the answer.
            if len(answer.reasoning) > reasoning_length and len(answer.text) >= text_length:
                print_dimmed(answer.reasoning[reasoning_length:])
                reasoning_length, is_in_reasoning = len(answer.reasoning), True
            if text_delta and is_in_reasoning:
                print_note("\n")
                is_in_reasoning = False
            if text_delta:
                write(text_delta)
                text_length += len(text_delta)
            if interrupts:
                break
    if is_in_reasoning:
        print_note("")
    if answer.finish_reason == "context":
        print_note("The context is full, so the answer stops here.")


def _read_terminal_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    from flashstream.cli.history import open_input_history

    keys = KeyBindings()

    @keys.add("escape", "enter")
    def insert_newline(event: Any) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter")
    def submit_line(event: Any) -> None:
        if event.current_buffer.document.text_before_cursor.endswith("\\"):
            event.current_buffer.delete_before_cursor()
            insert_newline(event)
        else:
            event.current_buffer.validate_and_handle()

    print_note("/help lists the commands. Ctrl-C stops an answer. /bye leaves.")
    session = PromptSession[str](multiline=True, key_bindings=keys, history=open_input_history())
    while True:
        try:
            yield session.prompt("> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


@contextmanager
def _defer_interrupts(answer: Answer) -> Iterator[list[bool]]:
    """Let the current token finish on Ctrl-C, which keeps the caches warm. A second one raises."""
    interrupts: list[bool] = []

    def on_interrupt(*_: object) -> None:
        if interrupts or not answer.token_ids:
            raise KeyboardInterrupt
        interrupts.append(True)

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield interrupts
    except KeyboardInterrupt:
        print_output("\n")
    finally:
        signal.signal(signal.SIGINT, previous)


class TerminalChat:
    def __init__(self, model: ChatModel, flags: GenerationFlags) -> None:
        self._model, self._flags = model, flags
        self._conversation = Conversation(model, flags.system)
        self._thinking = flags.think
        self._last_answer: Answer | None = None

    def _format_stats(self) -> str:
        model, conversation = self._model, self._conversation
        visible = conversation.get_visible_messages(conversation.truncated_count)
        # Some templates reject a conversation without a user message.
        has_user_message = any(message["role"] == "user" for message in visible)
        token_count = conversation.count_tokens(visible) if has_user_message else 0
        lines = [
            format_banner(model),
            f"{len(conversation.messages)} messages; {token_count:,} of {model.context:,} tokens "
            f"in use; peak memory {format_size(machine.get_peak_memory())}",
        ]
        if self._last_answer:
            stats = self._last_answer.stats
            lines.append(
                f"Last prompt: {stats.prompt_tokens:,} tokens, {stats.reused_tokens:,} of them "
                f"reused, read in {stats.prefill_s:.2f} s. "
                f"Last answer: {format_answer_stats(self._last_answer)}"
            )
        return "\n".join(lines)

    def _set_thinking(self, setting: str) -> str:
        settings = {"on": True, "off": False, "": None}
        if setting not in settings:
            return "/think takes on, off or nothing. //think sends it as a message."
        self._thinking = settings[setting]
        return f"Thinking is {setting or 'as the template has it'}."

    def _run_command(self, name: str, argument: str) -> str:
        conversation = self._conversation
        if name in ("/save", "/load"):
            if not argument:
                raise FlashStreamError(f"{name} needs a file's name")
            path = expand_user_path(argument.strip("\"'"))
            (conversation.save if name == "/save" else conversation.load)(path)
            action = "Saved" if name == "/save" else "Loaded"
            return f"{action} {len(conversation.messages)} messages: {path}"
        if name == "/think":
            return self._set_thinking(argument)
        if argument:
            return f"{name} takes nothing after it. /{name} sends it as a message."
        if name == "/reset":
            conversation.reset()
            return "The conversation starts again."
        return self._format_stats() if name == "/stats" else HELP

    def _answer_message(self, line: str) -> None:
        conversation, bar = self._conversation, ProgressBar()
        messages, truncated_count = conversation.fit_to_context(line, self._flags.max_tokens)
        options: dict[str, Any] = {"max_tokens": self._flags.max_tokens, **self._flags.sampling}
        answer = self._model.chat(messages, thinking=self._thinking, progress=bar, **options)
        if truncated_count > conversation.truncated_count:
            print_note(
                f"The context is full, so the model no longer sees the first {truncated_count} "
                "messages. /save still writes them all."
            )
        with _defer_interrupts(answer) as interrupts:
            show_answer(answer, bar, interrupts, markdown=sys.stdout.isatty())
        if answer.finish_reason is None:
            print_note("The answer was interrupted here.")
        elif answer.finish_reason == "length":
            print_note("The answer reached --max-tokens, so it stops here.")
        print_note(format_answer_stats(answer))
        self._last_answer = answer
        if answer.token_ids or answer.finish_reason:
            conversation.add_turn(line, answer.text, truncated_count)

    def _handle_line(self, line: str) -> None:
        name, *arguments = line.split(maxsplit=1)
        if name in COMMANDS:
            print_note(self._run_command(name, "".join(arguments).strip()))
        elif _COMMAND_LIKE.fullmatch(name) and name.startswith("//"):
            self._answer_message(line.replace("/", "", 1))
        elif not _COMMAND_LIKE.fullmatch(name) or os.path.exists(name):
            self._answer_message(line)
        else:
            print_note(
                f"{name} is not a command. /help lists them, and /{name} sends it as a message."
            )

    def run(self) -> None:
        print_note(format_banner(self._model))
        warn_about_missing_template(self._model)
        is_terminal = sys.stdin.isatty()
        lines = _read_terminal_lines() if is_terminal else read_lines(self._model.context)
        for line in filter(str.strip, lines):
            if line.strip() in EXIT_COMMANDS:
                return
            try:
                self._handle_line(line)
            except (FlashStreamError, OSError) as error:
                if not is_terminal:
                    raise
                print_note(f"error: {error}")
