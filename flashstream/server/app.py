"""The HTTP routes and their access checks."""

import time
from collections.abc import Awaitable, Callable, Collection
from importlib import resources
from typing import NamedTuple

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from flashstream.chat.schemas.dispatch import RequestDefaults
from flashstream.errors import FlashStreamError
from flashstream.server import access
from flashstream.server.errors import ApiError
from flashstream.server.protocols import completions, messages, responses
from flashstream.server.protocols.writer import RequestParser
from flashstream.server.request_handler import RequestHandler, create_json_response

Route = Callable[[Request], Awaitable[Response]]

_PARSERS = {
    "/chat/completions": RequestParser(completions.parse_chat_request),
    "/completions": RequestParser(completions.parse_completion_request),
    "/responses": RequestParser(responses.parse_request, copy_count=2),
    "/messages": RequestParser(messages.parse_request, copy_count=2),
}
_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
    "txt": "text/plain",
}
_PAGE_HEADERS = {
    # Trusted types make the browser refuse any string that a script would turn into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class ServerSettings(NamedTuple):
    model_name: str  # the id that responses report
    is_local: bool = True  # whether a request's Host and Origin must be this machine
    api_key: str | None = None
    origins: Collection[str] = ()  # allowed by CORS
    defaults: RequestDefaults = RequestDefaults()


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        route = f"{request.method} {request.url.path:.200}"
        api_error = ApiError(f"{route}: {error.detail}", None, error.status_code)
    else:
        api_error = ApiError.from_exception(error)
        request.scope["entry"].record_error(api_error)
    is_anthropic = request.url.path.startswith("/v1/messages")
    is_anthropic |= "anthropic-version" in request.headers
    body = messages.format_error(api_error) if is_anthropic else api_error.to_json()
    headers = {"Retry-After": "1"} if api_error.status == 429 else None
    return create_json_response(body, api_error.status, headers)


def _create_api_router(handler: RequestHandler) -> APIRouter:
    router = APIRouter()
    description = {
        "id": handler.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "flashstream",
        "max_model_len": handler.context,
    }

    def create_api_route(parser: RequestParser) -> Route:
        async def handle_request(request: Request) -> Response:
            return await handler.handle_request(parser, request)

        return handle_request

    for path, parser in _PARSERS.items():
        router.post(path)(create_api_route(parser))

    @router.post("/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        count = await handler.count_tokens(_PARSERS["/messages"], request)
        return create_json_response({"input_tokens": count})

    @router.get("/models")
    async def list_models() -> Response:
        return create_json_response({"object": "list", "data": [description]})

    @router.get("/models/{name:path}")
    async def get_model() -> Response:
        return create_json_response(description)

    return router


def _create_page_router() -> APIRouter:
    router = APIRouter()

    def create_file_route(content: bytes, media_type: str) -> Route:
        async def send_file(request: Request) -> Response:
            return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

        return send_file

    for file in resources.files("flashstream.server").joinpath("page").iterdir():
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" + file.name.removesuffix("index.html")
            endpoint = create_file_route(file.read_bytes(), media_type)
            router.api_route(path, methods=["GET", "HEAD"])(endpoint)
    return router


def create_app(handler: RequestHandler, settings: ServerSettings) -> ASGIApp:
    async def check_origin(request: Request) -> None:
        if settings.is_local:
            access.check_host_and_origin(request.headers, settings.origins)

    async def check_key(request: Request) -> None:
        if settings.api_key:
            access.check_api_key(request.headers, settings.api_key)

    app = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(check_origin)])
    app.include_router(_create_api_router(handler), prefix="/v1", dependencies=[Depends(check_key)])
    app.include_router(_create_page_router())

    @app.get("/health")
    async def get_health() -> Response:
        is_readable = await handler.store_health.check_readable()
        status = "ok" if is_readable else "store_unavailable"
        counts = {"running": handler.running_count, "waiting": handler.waiting_count}
        return create_json_response({"status": status, **counts}, 200 if is_readable else 503)

    for error_class in (FlashStreamError, HTTPException, Exception):
        app.add_exception_handler(error_class, _handle_error)
    return CORSMiddleware(
        app,
        allow_origins=settings.origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )
