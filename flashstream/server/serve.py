"""Starting the server."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import uvicorn

from flashstream.chat.pipeline import ChatPipeline
from flashstream.chat.schemas.dispatch import RequestDispatcher
from flashstream.model import Model
from flashstream.server import limits
from flashstream.server.app import ServerSettings, create_app
from flashstream.server.memory_accountant import MemoryAccountant, RequestReservation
from flashstream.server.preparation import RequestPreparer
from flashstream.server.request_handler import RequestHandler
from flashstream.server.request_log import RequestLog
from flashstream.server.scheduler import Scheduler


class _HttpServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, handler: RequestHandler) -> None:
        super().__init__(config)
        self._handler = handler

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._handler.abort_requests()
        await super().shutdown(sockets)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn raises the signal again at its end, which would kill the process before it saves.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handle_exit)
        super().run(sockets)


@contextmanager
def open_server(
    model: Model,
    settings: ServerSettings,
    notify: Callable[[str], None],
    write_line: Callable[[str], object],
) -> Iterator[uvicorn.Server]:
    """Yield a server that is ready to run. `write_line` receives the request log."""
    model.text  # noqa: B018  # raises if the store has no tokenizer
    with ExitStack() as cleanup:
        log = cleanup.enter_context(closing(RequestLog(write_line)))
        matcher_cleanup = cleanup.enter_context(ExitStack())  # runs after the scheduler has stopped
        scheduler = Scheduler(model.engine, model.plan.options.sequences, notify)
        cleanup.callback(scheduler.close)
        accountant = MemoryAccountant(model.engine, scheduler)
        reserve = partial(accountant.reserve_blocking, RequestReservation(is_permanent=True))
        pipeline = ChatPipeline(model, reserve, matcher_cleanup)
        dispatcher = RequestDispatcher(pipeline, settings.defaults)
        preparer = RequestPreparer(settings.model_name, dispatcher, accountant)
        handler = RequestHandler(preparer, scheduler)
        config = uvicorn.Config(
            log.wrap_app(create_app(handler, settings)),
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=2,
            limit_concurrency=limits.MAX_CONNECTIONS,
        )
        yield _HttpServer(config, handler)
