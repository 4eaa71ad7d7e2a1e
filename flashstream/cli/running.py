"""The commands that run a model."""

import json
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from flashstream.cli import options as o
from flashstream.cli import piped_input, reports
from flashstream.errors import FlashStreamError
from flashstream.systems import machine
from flashstream.utils.terminal import START_TIME, ProgressBar, print_note

if TYPE_CHECKING:
    from flashstream.chat.answer import Answer
    from flashstream.chat.chat_model import ChatModel
    from flashstream.library.stores import StoreHandle
    from flashstream.planning.options import PlanOptions

TERMINAL_BYTES = 24 << 20  # line editing and Markdown


def _load_model(store: Path, run_flags: o.RunFlags, options: "PlanOptions") -> "ChatModel":
    from flashstream.chat.chat_model import ChatModel

    return ChatModel(
        store,
        run_flags.memory,  # the default is what is free now, after any conversion
        context=options.context,
        threads=options.threads,
        max_kl=options.max_kl,
        draft=options.draft,
        kv_bits=options.kv_bits,
        sequences=options.sequences,
        reserve=options.overhead,
        device=run_flags.device,
        vram=run_flags.vram,
        mirror=run_flags.mirror,
        prompt_cache=run_flags.prompt_cache,
        prompt_cache_size=run_flags.prompt_cache_size,
        notify=print_note,
    )


def open_store(model: str, run_flags: o.RunFlags, options: "PlanOptions") -> "StoreHandle":
    from flashstream.library.stores import StoreHandle

    if run_flags.draft and run_flags.no_draft:
        raise FlashStreamError("--draft and --no-draft contradict each other")
    handle = StoreHandle(model, run_flags.quant, run_flags.budget, options)
    if run_flags.draft:
        handle.add_draft(run_flags.draft)
    return handle


def start_model(
    store: "StoreHandle",
    run_flags: o.RunFlags,
    options: "PlanOptions",
    generation_flags: o.GenerationFlags,
) -> "ChatModel":
    model = _load_model(store.root, run_flags, options)
    model.decoder.weights.reader.on_corruption = store.invalidate
    model.resolve_sampling(**generation_flags.sampling)  # reject invalid settings early
    return model


def chat(model: o.AnyModel, run_flags: o.RunFlags, generation_flags: o.GenerationFlags) -> None:
    """Talk to a model. Piped input is read as one message a line."""
    terminal_bytes = TERMINAL_BYTES * (sys.stdin.isatty() or sys.stdout.isatty())
    options = run_flags.to_planner_options().add_overhead(terminal_bytes)
    with open_store(model, run_flags, options) as handle:
        chat_model = handle.run_with_repair(
            lambda: start_model(handle, run_flags, options, generation_flags)
        )
        from flashstream.cli.chat import TerminalChat

        TerminalChat(chat_model, generation_flags).run()


def _read_prompt(argument: str | None, option: str | None) -> str:
    if argument is not None and option is not None:
        raise FlashStreamError("give the prompt as an argument or with --prompt, and not both")
    if undecodable := piped_input.UNDECODABLE_BYTE.search(argument or option or ""):
        raise FlashStreamError(f"the prompt is not UTF-8 at character {undecodable.start() + 1}")
    if option is not None:
        return option
    piped_text = "" if sys.stdin is None or sys.stdin.isatty() else piped_input.read_text()
    if argument is None and not piped_text:
        raise FlashStreamError("there is no prompt: give it as an argument, or pipe it in")
    return "\n\n".join(filter(None, [argument, piped_text]))


def generate(
    model: o.AnyModel,
    text: Annotated[str | None, Argument(help="The prompt. Any piped text follows it.")] = None,
    *,
    prompt: Annotated[
        str | None, Option(help="The whole prompt, with standard input left alone.")
    ] = None,
    raw: o.Raw = False,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False,
    as_json: o.Json = False,
    run_flags: o.RunFlags,
    generation_flags: o.GenerationFlags,
) -> None:
    """Answer one prompt: a user's message, or with --raw a text to continue."""
    system, options, has_output = generation_flags.system, run_flags.to_planner_options(), False
    if raw and (system is not None or generation_flags.think is not None):
        flag = "--think" if system is None else "--system"
        raise FlashStreamError(f"{flag} needs the chat template, which --raw skips")
    prompt_text = _read_prompt(text, prompt)

    def answer_prompt() -> None:
        nonlocal has_output
        chat_model = start_model(handle, run_flags, options, generation_flags)
        from flashstream.cli import chat

        print_note(chat.format_banner(chat_model))
        bar = ProgressBar()
        settings: dict[str, Any] = {"ignore_eos": ignore_eos, "progress": bar}
        settings |= {**generation_flags.sampling, "max_tokens": generation_flags.max_tokens}
        if raw:
            answer = chat_model.generate(prompt_text, **settings)
        else:
            chat.warn_about_missing_template(chat_model)
            answer = chat_model.chat(
                prompt_text, system=system, thinking=generation_flags.think, **settings
            )
        if as_json:
            return print(json.dumps(_create_report(chat_model, answer, bar)))
        try:
            chat.show_answer(answer, bar, interrupts=[])
        finally:
            has_output = bool(answer.token_ids)
        print_note(chat.format_answer_stats(answer))

    with open_store(model, run_flags, options) as handle:
        handle.run_with_repair(answer_prompt, can_retry=lambda: not has_output)


def _create_report(model: "ChatModel", answer: "Answer", bar: ProgressBar) -> dict[str, Any]:
    """Generate all of `answer`, and return it with its metrics."""
    startup_s = time.perf_counter() - START_TIME
    with bar:
        answer.read()
    stats = answer.stats
    return {
        "text": answer.text,
        "reasoning": answer.reasoning,
        "token_ids": answer.token_ids,
        "finish_reason": answer.finish_reason,
        "prompt_tokens": stats.prompt_tokens,
        "prefill_tok_s": stats.prefill_tok_s,
        "decode_tok_s": stats.decode_tok_s,
        "first_token_s": startup_s + stats.prefill_s,
        "read_bytes": model.read_bytes,
        "decode_read_bytes": stats.decode_read_bytes,
        "decode_passes": stats.decode_passes,
        "cache_hit_rate": stats.hit_rate,
        "peak_memory_bytes": machine.get_peak_memory(),
        "context": model.context,
        "mode": model.mode,
        "device": model.device,
        "reused_tokens": stats.reused_tokens,
    }


def bench(
    model: o.LocalModel,
    *,
    prompt: Annotated[str, Option(help="The message to answer.")] = "Explain how bread rises.",
    max_tokens: Annotated[int, Option(min=2, help="How many tokens to time.")] = 64,
    raw: o.Raw = False,
    trace: Annotated[
        Path | None, o.make_path_option("Write a timeline that Perfetto opens.")
    ] = None,
    as_json: o.Json = False,
    load_flags: o.LoadFlags,
) -> None:
    """Measure this machine, the speed that its CPU reaches, and where the time goes."""
    from flashstream.cli.chat import format_banner
    from flashstream.library.stores import open_local_store
    from flashstream.measure.bandwidth import measure_disk
    from flashstream.measure.bench import run_bench

    options = load_flags.to_planner_options()
    with open_local_store(model, load_flags.budget) as store:
        disk = measure_disk(store)[-1]  # first, while the budget can hold its buffers
        run_flags = o.RunFlags(
            load_flags.memory, mirror=load_flags.mirror, device=o.DeviceChoice.cpu
        )
        chat_model = _load_model(store, run_flags, options)
        print_note(format_banner(chat_model))
        with trace.open("w") if trace else nullcontext() as file:
            metrics = run_bench(chat_model, disk, prompt, raw, max_tokens, file)
    print(json.dumps(metrics) if as_json else reports.format_bench(metrics))
