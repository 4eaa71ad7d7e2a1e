"""The error for a prompt that exceeds the context, with options under which it would fit."""

from contextlib import suppress
from dataclasses import dataclass, replace

from flashstream.errors import BudgetError, ContextError, UnsupportedError
from flashstream.planning.options import PlanOptions
from flashstream.planning.planner import make_plan
from flashstream.planning.stored_model import StoredModel
from flashstream.store.layouts import ceil_div, round_up
from flashstream.systems.hardware import Hardware
from flashstream.utils.sizes import MIB

_OUTPUT_TOKENS = 512  # that a suggested context leaves for the reply


@dataclass
class ContextLimit:
    model: StoredModel
    options: PlanOptions
    hardware: Hardware
    context: int

    @property
    def max_context(self) -> int:
        return self.model.architecture.max_context

    def _suggest_options(self, context: int) -> str:
        options, flag = replace(self.options, context=context), f"--context {context}"
        try:
            make_plan(self.model, options, self.hardware)
            return flag
        except BudgetError as error:
            if options.device == "cuda":  # either budget may be the one that is too small
                return f"{flag} with a larger --vram or --memory, as {error}"
            suggestion = f"{flag} --memory {ceil_div(error.minimum, MIB)}M"
        with suppress(BudgetError, UnsupportedError):
            make_plan(self.model, replace(options, kv_bits=8), self.hardware)
            suggestion += f", or {flag} --kv-bits 8"
        return suggestion

    def create_error(self, token_count: int, is_estimate: bool = False) -> ContextError:
        # Clients recognise an overflow by the second clause, and read the limit from it.
        message = (
            f"the prompt has {'about ' * is_estimate}{token_count:,} tokens, and the context holds "
            f"{self.context:,}: this model's maximum context length is {self.context} tokens"
        )
        if self.context == self.max_context:
            return ContextError(f"{message}, which no option can raise. Shorten the prompt")
        if token_count > self.max_context:
            return ContextError(
                f"{message} with these options, and no option can raise it above "
                f"{self.max_context:,}. Shorten the prompt"
            )
        context = min(round_up(token_count + _OUTPUT_TOKENS, _OUTPUT_TOKENS), self.max_context)
        return ContextError(
            f"{message} with these options. Shorten the prompt, or start with "
            f"{self._suggest_options(context)}"
        )
