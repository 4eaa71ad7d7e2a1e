"""The `serve` command, which is the only part of the CLI that imports the server."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from flashstream.cli import options as o
from flashstream.cli.running import open_store, start_model
from flashstream.utils.terminal import print_note, write_log_line


def serve(
    model: o.AnyModel,
    *,
    host: Annotated[str, Option(help="Any address but loopback needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="FLASHSTREAM_API_KEY", help="What clients must send.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(help="A web or desktop app to let in, such as http://localhost:3000. Repeatable."),
    ] = None,
    name: Annotated[str | None, Option(help="The model's id. Default: its own name.")] = None,
    parallel: Annotated[int, Option(min=1, max=64, help="Answers that share each pass.")] = 4,
    run_flags: o.RunFlags,
    generation_flags: o.GenerationFlags,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page. Sampling options are defaults."""
    from flashstream.server.access import bind_socket, is_loopback, normalize_origin
    from flashstream.server.footprint import get_server_overhead

    origins = [normalize_origin(origin) for origin in allow_origin or ()]
    overhead = get_server_overhead(parallel)
    options = replace(run_flags.to_planner_options(), sequences=parallel, overhead=overhead)
    with (
        bind_socket(host, port, api_key) as listener,
        open_store(model, run_flags, options) as handle,
    ):
        chat_model = handle.run_with_repair(
            lambda: start_model(handle, run_flags, options, generation_flags)
        )
        from flashstream.chat.schemas.dispatch import RequestDefaults
        from flashstream.cli import chat
        from flashstream.server.app import ServerSettings
        from flashstream.server.serve import open_server

        defaults = RequestDefaults(
            generation_flags.system,
            generation_flags.max_tokens,
            generation_flags.sampling,
            generation_flags.think,
        )
        model_name = name or chat_model.info["name"]
        settings = ServerSettings(model_name, is_loopback(host), api_key, origins, defaults)
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}"
        with chat_model, open_server(chat_model, settings, print_note, write_log_line) as server:
            print_note(chat.format_banner(chat_model))
            chat.warn_about_missing_template(chat_model)
            print_note(f"Chat in a browser at {url}/")
            print_note(f"Serving {settings.model_name} at {url}/v1")
            server.run([listener])
