"""The Python API: a model by any name."""

import os
from contextlib import ExitStack
from typing import Any

from flashstream.chat.answer import Answer as Answer
from flashstream.chat.chat_model import ChatModel
from flashstream.errors import CheckpointError, StoreError
from flashstream.generation.arguments import validate_load_arguments
from flashstream.library.stores import StoreHandle
from flashstream.planning.options import PlanOptions
from flashstream.systems import machine
from flashstream.utils.paths import expand_user_path
from flashstream.utils.sizes import parse_size


class ModelNotFoundError(StoreError, CheckpointError):
    """The name matches no store and no available checkpoint."""


class Model(ChatModel):
    """A store, a checkpoint's path or a model's name, ready to run."""

    def __init__(
        self,
        store: str | os.PathLike[str],
        memory: str | int | None = None,
        *,
        quant: str | None = None,
        draft: bool | str = True,
        **options: Any,
    ) -> None:
        validate_load_arguments(store, memory=memory, **options)
        budget = None if memory is None else parse_size(memory)
        threads = options.get("threads") or machine.get_default_thread_count()
        planned_budget = budget or machine.get_default_budget()
        plan_options = PlanOptions(planned_budget, threads, options.get("context"))
        try:
            handle = StoreHandle(store, quant, budget, plan_options)
        except CheckpointError as error:
            if expand_user_path(store).exists():
                raise
            raise ModelNotFoundError(error) from error
        with ExitStack() as cleanup:
            cleanup.enter_context(handle)
            if isinstance(draft, str):
                handle.add_draft(draft)
            load = super().__init__
            handle.run_with_repair(lambda: load(handle.root, memory, draft=bool(draft), **options))
            self.decoder.weights.reader.on_corruption = handle.invalidate
            self.exit_stack.push(cleanup.pop_all())


load = Model
