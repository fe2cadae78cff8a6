"""Each command's arguments. The work is imported when it runs, so that --help is quick."""

import gc
import sys
from typing import Annotated

import typer

import braze

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")]
MaxTokens = Annotated[int, typer.Option(help="The most tokens in an answer.")]
Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
Quantization = Annotated[
    str | None, typer.Option(help="int8, int4 or none. By default, BRAZE_QUANTIZATION or int8.")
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
) -> None:
    """Answer one prompt."""
    from braze.cli.talk import answer, user_message

    _import_engine()
    params = braze.SamplingParams(max_tokens=max_tokens, temperature=temperature)
    text = sys.stdin.read() if prompt == "-" else prompt
    request = text if raw else [user_message(text)]
    with braze.LLM(model, quantization=quantization) as llm:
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
def bench(model: Model, quantization: Quantization = None) -> None:
    """Measure prefill and decode against this machine's limits, kernel by kernel."""
    _import_engine()
    from braze.cli.bench import report

    with braze.LLM(model, quantization=quantization) as llm:
        report(llm)


@app.command()
def info(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the devices, the backends, and each setting with where its value came from."""
    from braze.cli.info import report

    report(as_json=as_json)


def _import_engine() -> None:
    """Importing PyTorch makes objects that live for good; scanning them only slows the start."""
    gc.disable()
    try:
        import braze.llm  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
