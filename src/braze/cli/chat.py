"""`braze chat`. The work is imported when it runs, so that --help is quick."""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer

import braze
from braze.cli.adapters import Lora, lora_request
from braze.cli.options import ModelOptions, SpeculationOptions, Temperature, is_url, loads_model
from braze.cli.startup import Load
from braze.errors import ArgumentError

if TYPE_CHECKING:
    from braze.cli.talk import Model

_TEMPERATURE = 0.7
_PIPED_MAX_TOKENS = 1024  # Nobody is there to stop an answer that never ends.


@loads_model(ModelOptions, SpeculationOptions)
def chat(
    load: Load,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The most tokens in an answer. By default, no limit at a terminal, and 1024 for "
            "piped input.",
        ),
    ] = None,
    temperature: Temperature = None,
    lora: Lora = None,
    history: Annotated[
        bool, typer.Option(help="Store what you enter, for later chats' Up and Ctrl-R.")
    ] = True,
    api_key: Annotated[
        str | None, typer.Option(help="With a URL: its key. By default, BRAZE_API_KEY's first.")
    ] = None,
    model_name: Annotated[
        str | None, typer.Option(help="With a URL: which of its models. By default, the first.")
    ] = None,
) -> None:
    """Hold a conversation. MODEL may also be the URL of a running server."""
    from braze.cli.conversation import Conversation
    from braze.cli.display import notice
    from braze.cli.stdin import is_interactive, read_turns

    with ExitStack() as stack:
        if is_url(load.keywords["model"]):
            model = _remote(load, lora, temperature, api_key, model_name)
        elif api_key or model_name:
            raise ArgumentError("--api-key and --model-name are for the URL of a server")
        else:
            model = _local(stack, load, lora, temperature)
        if is_interactive():
            from braze.cli.terminal import line_editor

            notice(f"Chatting with {model.name}. /help lists the commands, and Ctrl-D leaves.")
            read = stack.enter_context(line_editor(keeps_history=history))
            Conversation(model, system, max_tokens, is_interactive=True).hold(read)
        else:
            turns, max_tokens = read_turns(), max_tokens or _PIPED_MAX_TOKENS
            conversation = Conversation(model, system, max_tokens, is_interactive=False)
            conversation.hold(lambda: next(turns, None))


def _local(stack: ExitStack, load: Load, lora: str | None, temperature: float | None) -> "Model":
    from braze.cli.local_model import LocalModel
    from braze.cli.talk import user_message

    params = braze.SamplingParams(temperature=temperature)
    adapter = None if lora is None else lora_request(lora)
    llm = stack.enter_context(load())
    llm.prepare_chat([user_message("Hi")])  # A model that cannot chat says so before anyone types.
    params = params.with_defaults({"temperature": _TEMPERATURE} | llm.sampling_defaults)
    return LocalModel(llm, load.keywords["model"], params, adapter)


def _remote(
    load: Load, lora: str | None, temperature: float | None, key: str | None, name: str | None
) -> "Model":
    from braze.cli.remote_model import RemoteModel

    if lora is not None:
        raise ArgumentError("a server has its own adapters: name one with --model-name")
    for option, default in (
        ModelOptions._field_defaults | SpeculationOptions._field_defaults
    ).items():
        if load.keywords[option] != default:
            raise ArgumentError(f"--{option.replace('_', '-')} is for braze serve, not for its URL")
    keys = os.environ.get("BRAZE_API_KEY", "").replace(",", " ").split()
    key = key.strip() if key else next(iter(keys), None)
    return RemoteModel(load.keywords["model"], key, name, temperature, _TEMPERATURE)
