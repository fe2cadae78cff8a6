"""`braze serve`. The server is imported when it runs, so that --help is quick."""

import logging
import os
import signal
import sys
from contextlib import ExitStack
from enum import StrEnum
from typing import Annotated, NamedTuple

import typer

from braze.cli.adapters import LoraModules, lora_requests
from braze.cli.options import ModelOptions, RankOptions, SpeculationOptions, loads_model
from braze.cli.startup import Load, works_for_rank_zero
from braze.errors import StateError

_HIDDEN = typer.Option(hidden=True)


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class ServingOptions(NamedTuple):
    """More arguments of `LLM`. The hidden ones are vLLM's, which its scripts pass."""

    enable_prefix_caching: Annotated[
        bool, typer.Option(help="Reuse the work on prompts that start alike.")
    ] = True
    generation_config: Annotated[
        str,
        typer.Option(help="auto takes sampling defaults from the model's files; vllm does not."),
    ] = "auto"
    seed: Annotated[
        int | None, typer.Option(help="Requests with no seed of their own draw one from this.")
    ] = None
    disable_log_requests: Annotated[bool, _HIDDEN] = False
    disable_log_stats: Annotated[bool, _HIDDEN] = False
    enable_chunked_prefill: Annotated[bool, _HIDDEN] = False
    enable_lora: Annotated[bool, _HIDDEN] = False
    enforce_eager: Annotated[bool, _HIDDEN] = False
    gpu_memory_utilization: Annotated[float | None, _HIDDEN] = None
    max_lora_rank: Annotated[int | None, _HIDDEN] = None
    max_loras: Annotated[int | None, _HIDDEN] = None
    max_num_batched_tokens: Annotated[int | None, _HIDDEN] = None
    max_num_seqs: Annotated[int | None, _HIDDEN] = None


@loads_model(ModelOptions, ServingOptions, SpeculationOptions, RankOptions)
def serve(
    load: Load,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            help="A key that clients must send, with its own prefix cache. May be repeated. By "
            "default, those in BRAZE_API_KEY. Beyond loopback, one is made if there is none."
        ),
    ] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Ask for no key, even beyond loopback.")
    ] = False,
    allowed_host: Annotated[
        list[str] | None,
        typer.Option(help="A name that Host and Origin may give, as a proxy's. May be repeated."),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(
            help="A web page that may call the server (CORS), as https://example.com. May be "
            "repeated. With *, any may, and a key is made if there is none."
        ),
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The name that clients use. By default, MODEL.")
    ] = None,
    lora_modules: LoraModules = None,
    max_requests: Annotated[
        int, typer.Option(min=1, help="The most requests running or queued; more get a 429.")
    ] = 256,
    log_level: Annotated[
        LogLevel,
        typer.Option(
            case_sensitive=False,
            help="info logs each request, warning only those that are refused or fail, and debug "
            "also /health, /metrics and the page's files.",
        ),
    ] = LogLevel.INFO,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, help="The seconds that requests get after SIGTERM or Ctrl-C.")
    ] = 25,
    # vLLM needs these. Here the formats of calls and reasoning come from the model's template.
    enable_auto_tool_choice: Annotated[bool, _HIDDEN] = False,
    tool_call_parser: Annotated[str | None, _HIDDEN] = None,
    reasoning_parser: Annotated[str | None, _HIDDEN] = None,
) -> None:
    """Serve a chat page, and OpenAI's and Anthropic's routes."""
    # Taken out, so that the ranks that we start do not inherit the keys.
    environment_keys = os.environ.pop("BRAZE_API_KEY", "").replace(",", " ").split()
    try:
        from braze.server import listener, logs
        from braze.server.access import Access
        from braze.server.app import App
    except ImportError as error:
        raise StateError(
            f"this needs the serve extra: in a clone, pip install '.[serve]' ({error})"
        ) from None

    if works_for_rank_zero(load):
        return
    if os.getpid() == 1:  # A container's first process would ignore SIGTERM while the model loads.
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    name = served_model_name or load.keywords["model"]
    adapters = lora_requests(lora_modules or [], name)
    with listener.bind(host, port) as socket, logs.logging_to_stderr(log_level):
        access = Access.for_address(
            socket.getsockname()[0],
            api_key or environment_keys,
            given_host=host,
            allowed_hosts=allowed_host or (),
            allowed_origins=allowed_origins or (),
            allow_unauthenticated=allow_unauthenticated,
        )
        if access.is_key_generated:
            print(f"API key, made for this run: {access.keys[0]}", file=sys.stderr)
        app = App(access)
        # In this order, so that the model outlives the server.
        with ExitStack() as model, listener.Listener(app, socket) as server:
            logging.getLogger("braze.server").info(
                "Loading %s. The chat page is at %s/", name, listener.url_of(socket)
            )
            logs.flush()  # Before a progress bar takes the line.
            llm = model.enter_context(load())
            app.serve_model(llm, name, max_requests=max_requests, adapters=adapters)
            stopped_by = server.serve_until_signal(shutdown_timeout)
    if stopped_by == signal.SIGINT:
        raise KeyboardInterrupt
