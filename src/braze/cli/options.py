"""The arguments that several commands take."""

import inspect
import json
import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Annotated, Any, NamedTuple

import typer

import braze
from braze.cli.startup import import_engine
from braze.errors import ArgumentError

Command = Callable[..., None]

MaxTokens = Annotated[int, typer.Option(help="The most tokens in an answer.")]
Temperature = Annotated[
    float | None,
    typer.Option(
        help="0 always takes the likeliest token. By default, the model's own; "
        "if it has none, 0 for generate and 0.7 for chat."
    ),
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda:1 and so on. By default, BRAZE_DEVICE or auto.")
]


class ModelOptions(NamedTuple):
    """Arguments of `LLM`, under its names."""

    model: Annotated[
        str, typer.Argument(help="A name on the Hugging Face hub, a folder, or a GGUF file.")
    ]
    quantization: Annotated[
        str | None,
        typer.Option(
            help="auto, int8, int4 or none. By default, BRAZE_QUANTIZATION or auto, which keeps a "
            "quantised file's own codes, and gives floats int8."
        ),
    ] = None
    device: Device = None
    max_model_len: Annotated[
        int | None, typer.Option(help="The most tokens in a prompt and its answer.")
    ] = None
    kv_cache_dtype: Annotated[
        str | None,
        typer.Option(help="auto, float16 or int8. By default, BRAZE_KV_CACHE_DTYPE or auto."),
    ] = None
    kv_cache_tokens: Annotated[
        int | None, typer.Option(help="The tokens that the KV cache holds, over all requests.")
    ] = None
    runner: Annotated[
        str, typer.Option(help="generate, pooling (embeddings and scores), or auto: by its files.")
    ] = "auto"
    model_impl: Annotated[
        str,
        typer.Option(help="braze, transformers, or auto: the native family if there is one."),
    ] = "auto"
    trust_remote_code: Annotated[
        bool, typer.Option(help="Fetch and run the Python code that comes with the model.")
    ] = False


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise typer.BadParameter(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise typer.BadParameter('it must be a JSON object, such as {"method": "none"}')
    return value


class SpeculationOptions(NamedTuple):
    """More arguments of `LLM`."""

    speculative_config: Annotated[
        Any,
        typer.Option(
            parser=_json_object,
            metavar="JSON",
            help='Where drafts come from: {"method": "ngram"}, which is the default, "mtp" or '
            '"none"; or {"model": DRAFT}.',
        ),
    ] = None


class RankOptions(NamedTuple):
    """More arguments of `LLM`."""

    tensor_parallel_size: Annotated[int, typer.Option(help="How many ranks split each layer.")] = 1
    pipeline_parallel_size: Annotated[
        int, typer.Option(help="How many stages share out the layers.")
    ] = 1
    data_parallel_size: Annotated[
        int, typer.Option(help="How many replicas share out the requests.")
    ] = 1
    enable_expert_parallel: Annotated[
        bool | None,
        typer.Option(help="Replicas share out a mixture's experts. By default they do."),
    ] = None


def is_url(model: str) -> bool:
    """A local or numeric address with a port needs no scheme."""
    return bool(re.match(r"https?://|(localhost|\d+(\.\d+){3}):\d+(/|$)", model, re.IGNORECASE))


def _load(model: str, **options: Any) -> "braze.LLM":
    if is_url(model):
        raise ArgumentError("only braze chat takes a URL; give a hub name, a folder or a GGUF file")
    return braze.LLM(model, **options)


def loads_model(*groups: type) -> Callable[[Command], Command]:
    """Gives a command the fields of `groups` as options, and passes it `LLM` bound to them."""

    def decorate(command: Command) -> Command:
        model, *shared = (
            each for group in groups for each in inspect.signature(group).parameters.values()
        )
        _, *own = inspect.signature(command).parameters.values()

        @wraps(command)
        def run(**values: Any) -> None:
            if not is_url(values["model"]):
                import_engine()
            arguments = {each.name: values.pop(each.name) for each in (model, *shared)}
            command(partial(_load, **arguments), **values)

        parameters = [model, *own, *shared]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate
