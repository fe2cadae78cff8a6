"""Each command's arguments. The work is imported when it runs, so that --help is quick."""

import sys
from typing import Annotated

import typer

import braze
from braze.cli import cache
from braze.cli.adapters import Lora, lora_request
from braze.cli.batch import batch
from braze.cli.chat import chat
from braze.cli.options import (
    Device,
    MaxTokens,
    ModelOptions,
    RankOptions,
    SpeculationOptions,
    Temperature,
    loads_model,
)
from braze.cli.serve import serve
from braze.cli.startup import Load, works_for_rank_zero
from braze.cli.trellis import trellis

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(cache.app, name="cache")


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
@loads_model(ModelOptions, SpeculationOptions, RankOptions)
def generate(
    load: Load,
    prompt: Annotated[
        str | None,
        typer.Argument(help="A message for the model. Piped text goes before it, or in its place."),
    ] = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = None,
    lora: Lora = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
) -> None:
    """Answer one prompt."""
    from braze.cli.local_model import LocalModel
    from braze.cli.stdin import read_prompt
    from braze.cli.talk import Answer, print_answer, user_message

    params = braze.SamplingParams(max_tokens=max_tokens, temperature=temperature)
    if works_for_rank_zero(load):
        return
    adapter = None if lora is None else lora_request(lora)
    text = read_prompt(prompt)
    request = text if raw else [user_message(text)]
    with load() as llm:
        params = params.with_defaults({"temperature": 0.0} | llm.sampling_defaults)
        model, answer = LocalModel(llm, load.keywords["model"], params, adapter), Answer()
        pieces = model.stream(request, max_tokens, answer)
        print_answer(pieces, answer, max_tokens, escapes=sys.stdout.isatty())


app.command()(chat)
app.command()(batch)
app.command()(serve)
app.command()(trellis)


@app.command()
@loads_model(ModelOptions)
def bench(load: Load) -> None:
    """Measure prefill and decode against this machine's limits, kernel by kernel."""
    from braze.cli.bench import report

    with load(enable_prefix_caching=False, speculative_config={"method": "none"}) as llm:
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
    device: Device = None,
    backend: Annotated[str | None, typer.Option(help="By default, BRAZE_BACKEND or auto.")] = None,
    operator: Annotated[
        list[str] | None, typer.Option(help="Check only this operator. May be repeated.")
    ] = None,
) -> None:
    """Hold each operator to its reference on this machine, and show its error and speed."""
    from braze.cli.check import report

    if not report(device, backend, operator or ()):
        raise typer.Exit(1)
