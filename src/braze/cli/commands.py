"""Each command's arguments. The work is imported when it runs, so that --help is quick."""

import gc
import signal
import sys
from functools import partial
from typing import Annotated

import typer

import braze
from braze.cli import cache
from braze.errors import ArgumentError, StateError, warn_once

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(cache.app, name="cache")

_KINDS = ("tensor", "pipeline", "data")

Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")]
MaxTokens = Annotated[int, typer.Option(help="The most tokens in an answer.")]
Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
Quantization = Annotated[
    str | None, typer.Option(help="int8, int4 or none. By default, BRAZE_QUANTIZATION or int8.")
]
TensorParallel = Annotated[int, typer.Option(help="How many ranks split each layer.")]
PipelineParallel = Annotated[int, typer.Option(help="How many stages share out the layers.")]
DataParallel = Annotated[int, typer.Option(help="How many replicas share out the requests.")]
ExpertParallel = Annotated[
    bool | None,
    typer.Option(help="Replicas share out a mixture's experts. By default they do."),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"braze {braze.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Fast PyTorch inference, with kernels written in Python and compiled in-process."""


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="A message for the model. - reads it from stdin.")],
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0.0,
    quantization: Quantization = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    tensor_parallel_size: TensorParallel = 1,
    pipeline_parallel_size: PipelineParallel = 1,
    data_parallel_size: DataParallel = 1,
    enable_expert_parallel: ExpertParallel = None,
) -> None:
    """Answer one prompt."""
    from braze.cli.talk import answer, user_message

    _import_engine()
    params = braze.SamplingParams(max_tokens=max_tokens, temperature=temperature)
    load = partial(
        braze.LLM,
        model,
        quantization=quantization,
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        data_parallel_size=data_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
    )
    if _works_for_rank_zero(load):
        return
    text = sys.stdin.read() if prompt == "-" else prompt
    request = text if raw else [user_message(text)]
    with load() as llm:
        answer(llm, request, params)


@app.command()
def chat(
    model: Model,
    max_tokens: MaxTokens = 1024,
    temperature: Temperature = 0.7,
    quantization: Quantization = None,
) -> None:
    """Hold a conversation. Ctrl-C stops an answer, and Ctrl-D leaves."""
    from braze.cli.talk import converse

    _import_engine()
    params = braze.SamplingParams(max_tokens=max_tokens, temperature=temperature)
    with braze.LLM(model, quantization=quantization) as llm:
        converse(llm, params)


@app.command()
def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, typer.Option(help="The bearer token that /v1 requires.")] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The name that clients use. By default, MODEL.")
    ] = None,
    quantization: Quantization = None,
    max_model_len: Annotated[
        int | None, typer.Option(help="The most tokens in a prompt and its answer.")
    ] = None,
    kv_cache_tokens: Annotated[
        int | None, typer.Option(help="The tokens that the KV cache holds, over all requests.")
    ] = None,
    enable_prefix_caching: Annotated[
        bool, typer.Option(help="Reuse the work on prompts that start alike.")
    ] = True,
    max_requests: Annotated[
        int, typer.Option(min=1, help="The most requests running or queued; more get a 429.")
    ] = 256,
    tensor_parallel_size: TensorParallel = 1,
    pipeline_parallel_size: PipelineParallel = 1,
    data_parallel_size: DataParallel = 1,
    enable_expert_parallel: ExpertParallel = None,
) -> None:
    """Serve OpenAI's completion routes. SIGTERM lets running requests finish."""
    if api_key is not None and not api_key.strip():
        raise ArgumentError("--api-key is empty")
    _import_engine()
    try:
        from braze.server import listener
        from braze.server.app import create_app
    except ImportError as error:
        raise StateError(
            f"this needs the serve extra: in a clone, pip install '.[serve]' ({error})"
        ) from None

    load = partial(
        braze.LLM,
        model,
        quantization=quantization,
        max_model_len=max_model_len,
        kv_cache_tokens=kv_cache_tokens,
        enable_prefix_caching=enable_prefix_caching,
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        data_parallel_size=data_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
    )
    if _works_for_rank_zero(load):
        return
    with listener.bind(host, port) as socket:
        if api_key is None and not listener.is_loopback(socket):
            warn_once(f"anyone who can reach {host} can use this server; see --api-key")
        with load() as llm:
            name = served_model_name or model
            listener.run(create_app(llm, name, api_key=api_key, max_requests=max_requests), socket)


@app.command()
def bench(model: Model, quantization: Quantization = None) -> None:
    """Measure prefill and decode against this machine's limits, kernel by kernel."""
    _import_engine()
    from braze.cli.bench import report

    with braze.LLM(model, quantization=quantization, enable_prefix_caching=False) as llm:
        report(llm)


@app.command()
def info(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the devices, the backends, and each setting with where its value came from."""
    from braze.cli.info import report

    report(as_json=as_json)


@app.command()
def check(
    device: Annotated[str | None, typer.Option(help="By default, BRAZE_DEVICE or auto.")] = None,
    backend: Annotated[str | None, typer.Option(help="By default, BRAZE_BACKEND or auto.")] = None,
    operator: Annotated[
        list[str] | None, typer.Option(help="Check only this operator. May be repeated.")
    ] = None,
) -> None:
    """Hold each operator to its reference on this machine, and show its error and speed."""
    from braze.cli.check import report

    if not report(device, backend, operator or ()):
        raise typer.Exit(1)


def _works_for_rank_zero(load: "partial[braze.LLM]") -> bool:
    """Under torchrun, only rank 0 talks to the user. Any other works until that one is done."""
    if all(load.keywords[f"{kind}_parallel_size"] == 1 for kind in _KINDS):
        return False
    from braze.llm.parallel.torchrun import launched_as

    launch = launched_as()
    if launch is None or launch[0] == 0:
        return False
    # The launcher signals every rank, but rank 0 may have requests to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    load().close()
    return True


def _import_engine() -> None:
    """Importing PyTorch makes objects that live for good; scanning them only slows the start."""
    gc.disable()
    try:
        import braze.llm  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
