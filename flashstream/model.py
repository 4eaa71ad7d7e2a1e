"""A loaded store, which runs token sequences. `chat` builds answers on it."""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np

from flashstream.assembly import CPU_ONLY, assemble_decoder, load_kernels, measure_and_plan
from flashstream.decoder.decoder import Decoder
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.errors import FlashStreamError
from flashstream.generation.arguments import convert_token_ids, require_type
from flashstream.generation.drafters import Drafter, ModelDrafter, MtpDrafter, NgramDrafter
from flashstream.generation.engine import Engine
from flashstream.generation.prefix_cache import PrefixCache
from flashstream.generation.prompt_cache import PromptCache, create_private_directory
from flashstream.generation.sampling import Sampler
from flashstream.generation.sequence import TokenSequence
from flashstream.generation.speculation import Speculator
from flashstream.gpu.selection import find_gpu, start_or_fall_back
from flashstream.kernels.cpu.runtime.library import KernelLibrary, compute_fingerprint
from flashstream.planning.context_overflow import ContextLimit
from flashstream.planning.options import DEFAULT_MAX_KL, CallerOverhead, PlanOptions
from flashstream.planning.plan import Plan
from flashstream.planning.planner import make_plan
from flashstream.planning.stored_model import StoredModel
from flashstream.sampling_settings import (
    SAMPLING_RULES,
    TRUNCATION_SETTINGS,
    SamplingConstraints,
    SamplingParams,
)
from flashstream.store.manifest import compute_digest
from flashstream.store.roles import TableRole
from flashstream.streaming.mirrors import MirrorNames, attach_mirrors
from flashstream.streaming.usage import load_usage_counts
from flashstream.systems import machine
from flashstream.systems.hardware import Hardware
from flashstream.text.bounded_codec import BoundedTextCodec
from flashstream.text.codec import TextCodec
from flashstream.text.outdated_tokenizers import correct_tokenizer
from flashstream.utils.forks import ForkGuard
from flashstream.utils.paths import expand_user_path
from flashstream.utils.progress import ProgressCallback, ignore_progress
from flashstream.utils.sizes import parse_size


def read_text(stored: StoredModel) -> BoundedTextCodec:
    if not stored.get_tables(TableRole.TOKENIZER):
        raise FlashStreamError(
            "the checkpoint had no tokenizer, so this store takes only token ids"
        )
    info = stored.weights.info
    text = BoundedTextCodec(stored.open_shard(TableRole.TOKENIZER).read_bytes("json"), info["text"])
    correct_tokenizer(text.tokenizer, str(info.get("source_config", {}).get("model_type")))
    return text


def _start_decoder(
    stored: StoredModel,
    options: PlanOptions,
    library: KernelLibrary,
    cleanup: ExitStack,
    notify: Callable[[str], None],
    hardware: Hardware,
) -> Decoder:
    """Plan and assemble a decoder. On failure, release its resources at once."""
    plan, cubin_names = measure_and_plan(stored, options, hardware), []
    if plan.gpu:
        from flashstream.gpu.precompile import precompile_kernels

        cubin_names = precompile_kernels(stored, plan, notify)
    machine.release_startup_memory()
    with ExitStack() as startup_cleanup:
        decoder = assemble_decoder(
            stored, plan, library, startup_cleanup, cubin_names, notify=notify
        )
        decoder.weights.preload()
        if plan.gpu:  # a launch may yet fail
            kv = KvCache(decoder.pools)
            decoder.forward([Span(kv, 0, [0])], output_count=1)
            kv.trim(0)
        cleanup.push(startup_cleanup.pop_all())
    return decoder


def _create_drafter(target: Decoder) -> Drafter:
    if target.architecture.mtp_layer:
        return MtpDrafter(target, target.architecture.vocab_size)
    if not target.plan.draft:
        return NgramDrafter()
    decoder = Decoder(target.plan.draft, target.resources, is_draft=True)
    return ModelDrafter(decoder, target.architecture.vocab_size)


def _warn_about_missing_settings(
    text_config: dict[str, Any], notify: Callable[[str], None]
) -> None:
    """Earlier releases stored only the names of the settings that they could not apply."""
    supported_names = SAMPLING_RULES.keys() | vars(SamplingConstraints()).keys()
    unused_settings = text_config.get("unused_settings", [])
    if names := [name for name in unused_settings if name in supported_names]:
        notify(
            f"This store lacks the checkpoint's {', '.join(names)}. To apply them, run the same "
            "`convert` or `pull` again, which keeps the weights."
        )


def _hash_kv_identity(stored: StoredModel, plan: Plan) -> str:
    """Hash every input that determines the KV cache's contents."""
    neurons = plan.skipping.neurons.items()
    threshold_indices = {layer: choice.predictor.threshold_index for layer, choice in neurons}
    kernels = [compute_fingerprint(name) for name in ("cpu", "cuda")[: 1 + bool(plan.gpu)]]
    parts = [stored.weights.content_hash, stored.predictors and stored.predictors.content_hash]
    options = [plan.options.kv_bits, plan.options.max_kl, bool(plan.architecture.mtp_layer)]
    if plan.gpu:  # its tiles, and so its rounding, depend on the model of GPU
        kernels.append(plan.gpu.name)
    serialized_model = stored.weights.info["model"]
    return compute_digest([parts, serialized_model, options, threshold_indices, kernels])


class Model:
    """A store that is ready to run. Threads may share it: a lock serializes their passes."""

    def __init__(
        self,
        store: str | os.PathLike[str],
        memory: str | int | None = None,
        *,
        context: int | None = None,
        threads: int | None = None,
        exact: bool = False,
        max_kl: float = DEFAULT_MAX_KL,
        draft: bool = True,
        kv_bits: int = 16,
        device: str = "auto",
        vram: str | int | None = None,
        mirror: MirrorNames = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_size: str | int = "4G",
        sequences: int = 1,
        reserve: CallerOverhead | None = None,
        notify: Callable[[str], None] = lambda message: None,
    ) -> None:
        """The KV cache holds `sequences` contexts. `reserve` is the caller's part of the budget."""
        options = PlanOptions(
            budget=machine.get_default_budget() if memory is None else parse_size(memory),
            threads=machine.get_default_thread_count() if threads is None else threads,
            context=context,
            max_kl=0 if exact else max_kl,
            draft=draft,
            kv_bits=kv_bits,
            device=device,
            vram=None if vram is None else parse_size(vram),
            sequences=sequences,
            overhead=reserve or CallerOverhead(),
        )
        stored = attach_mirrors(StoredModel.open(expand_user_path(store)), mirror)
        self.stored = stored = load_usage_counts(stored)
        cache_bytes = parse_size(prompt_cache_size)
        cache_directory = (
            None if prompt_cache is None else create_private_directory(Path(prompt_cache))
        )
        hardware = replace(CPU_ONLY, gpu=find_gpu(stored, options, notify))
        make_plan(stored, options, hardware)  # refuses a budget that is too small, before any work
        library = load_kernels(stored, kv_bits, notify)  # first, while the budget is unused
        machine.release_startup_memory()
        self.codec = read_text(stored) if stored.get_tables(TableRole.TOKENIZER) else None

        self._owner, self._lock, cleanup = ForkGuard(), threading.RLock(), ExitStack()
        self.exit_stack = cleanup  # run by `close`; callers may add to it
        self._close = weakref.finalize(self, self._owner.run_if_owner, cleanup.close)
        start = partial(_start_decoder, stored, options, library, cleanup, notify)
        self.decoder = decoder = start_or_fall_back(start, hardware, device, notify)
        self.plan = plan = decoder.plan
        self._prompt_cache: PromptCache | None = None
        if cache_directory:
            identity = _hash_kv_identity(stored, plan)
            self._prompt_cache = PromptCache(
                cache_directory, cache_bytes, identity, decoder, notify
            )
            cleanup.callback(self._prompt_cache.close)
        speculator = Speculator(decoder, _create_drafter(decoder)) if draft else None
        self.engine = Engine(decoder, PrefixCache(decoder, self._prompt_cache), speculator)

        self.info, self.weight_bytes = stored.weights.info, stored.weights.nbytes
        self.budget, self.threads = options.budget, options.threads
        self.mode, self.device = plan.skipping.description, "cuda" if plan.gpu else "cpu"
        self.drafting = plan.drafting
        self._context_limit = ContextLimit(stored, options, hardware, plan.context)
        if self.codec:
            self.codec.context_limit = self._context_limit
        _warn_about_missing_settings(self.info["text"], notify)

    @property
    def context(self) -> int:
        return self._context_limit.context

    @property
    def text(self) -> TextCodec:
        self._owner.require_owner_process()
        return self.codec or read_text(self.stored)  # which raises if there is no tokenizer

    @property
    def read_bytes(self) -> int:
        """Weights read from disk since loading."""
        return self.decoder.weights.reader.read_bytes

    def validate_tokens(self, token_ids: Sequence[int], name: str = "prompt") -> list[int]:
        """Return `token_ids` as a list that fits the context. Errors call it `name`."""
        tokens = convert_token_ids(name, token_ids, self.decoder.architecture.vocab_size)
        if len(tokens) > self.context:
            raise self._context_limit.create_error(len(tokens))
        return tokens

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        self._owner.require_owner_process()  # first: a fork may inherit a held lock
        with self._lock:
            if not self._close.alive:
                raise FlashStreamError("the model is closed")
            yield

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """Return a float32 [tokens, vocabulary] array: row i scores the token after token i."""
        tokens = self.validate_tokens(token_ids, "token_ids")
        sequence = self.create_sequence(tokens, max_tokens=0)
        result = np.empty((len(token_ids), self.decoder.architecture.vocab_size), np.float32)

        def store_logits(start: int, logits: np.ndarray) -> None:
            result[start : start + len(logits)] = logits

        sequence.score_prompt(store_logits)
        list(self.run_steps(sequence, ignore_progress))
        return result

    @contextmanager
    def reserve_text_memory(self, character_count: int) -> Iterator[None]:
        """Hold the lock, and the memory to tokenize `character_count` characters."""
        with self._acquire_lock(), self.engine.reservations.reserve_for_text(character_count):
            yield

    def reserve_memory(self, nbytes: int) -> bool:
        """Reserve `nbytes` more permanently, which may shorten `context`. Return success."""
        with self._acquire_lock():
            if context := self.engine.reservations.reserve_permanently(nbytes):
                limit = self._context_limit
                limit.context, limit.options = context, limit.options.add_overhead(nbytes)
            return bool(context)

    def resolve_sampling(self, **overrides: Any) -> SamplingParams:
        """Return the model's sampling defaults, with the `overrides` that are not None."""
        if unknown_names := sorted(overrides.keys() - SAMPLING_RULES.keys()):
            raise FlashStreamError(
                f"{unknown_names[0]} is not an option here. The options for every answer are "
                f"max_tokens, ignore_eos, {', '.join(SAMPLING_RULES)}"
            )
        overrides = {name: value for name, value in overrides.items() if value is not None}
        # A truncation setting implies sampling, unless a temperature is set.
        implied = {"temperature": 1.0} if overrides.keys() & TRUNCATION_SETTINGS else {}
        return SamplingParams(**{**implied, **self.info["text"]["sampling"], **overrides})

    def create_sequence(
        self,
        prompt: Sequence[int],
        max_tokens: int | None = None,
        ignore_eos: bool = False,
        **sampling: Any,
    ) -> TokenSequence:
        """Validate the arguments, and return a sequence for `engine` to advance."""
        self._owner.require_owner_process()
        if max_tokens is not None:
            require_type("max_tokens", max_tokens, Integral)
            if max_tokens < 0:
                raise FlashStreamError(f"max_tokens must be 0 or more, not {max_tokens}")
        tokens, text_config = self.validate_tokens(prompt), self.info["text"]
        constraints = SamplingConstraints(
            **text_config.get("constraints", {}),
            prompt_length=len(tokens),
            end_tokens=text_config["end_tokens"],
        )
        sampler = Sampler(replace(self.resolve_sampling(**sampling), constraints=constraints))
        end_tokens = set() if ignore_eos else set(text_config["end_tokens"])
        return TokenSequence(tokens, max_tokens, self.context, sampler, end_tokens)

    def run_steps(self, sequence: TokenSequence, progress: ProgressCallback) -> Generator[None]:
        """Yield after each pass. Release the KV cache of `sequence` on exhaustion or close."""
        try:
            while not sequence.finish_reason:
                with self._acquire_lock():
                    self.engine.step([sequence], progress)
                yield
        finally:
            try:
                self._release(sequence)
            except KeyboardInterrupt:  # it may have arrived before anything was freed
                self._release(sequence)
                raise
        if self._prompt_cache and self._owner.is_owner_process:
            self._prompt_cache.wait_for_saves()  # outside the lock, so that other threads run

    def _release(self, sequence: TokenSequence) -> None:
        if self._owner.is_owner_process:
            with self._lock:
                if self._close.alive:
                    self.engine.release(sequence)

    def close(self) -> None:
        """Stop the threads and close the files. Dropping the model does the same."""
        if self._owner.is_owner_process:
            with self._lock:
                self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


load = Model
