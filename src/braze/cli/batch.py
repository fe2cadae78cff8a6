"""`braze batch`. The work is imported when it runs, so that --help is quick."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from braze.cli.adapters import LoraModules, lora_requests
from braze.cli.display import escaped
from braze.cli.options import ModelOptions, RankOptions, SpeculationOptions, loads_model
from braze.cli.startup import Load, works_for_rank_zero

if TYPE_CHECKING:
    from braze.batch.job import Batch

_LOG_SECONDS = 30


class BatchOptions(NamedTuple):
    """More arguments of `LLM`."""

    generation_config: Annotated[
        str,
        typer.Option(help="auto takes sampling defaults from the model's files; vllm does not."),
    ] = "auto"


@loads_model(ModelOptions, BatchOptions, SpeculationOptions, RankOptions)
def batch(
    load: Load,
    source: Annotated[
        Path,
        typer.Option(
            "--input-file", "-i", help="Requests in OpenAI's JSONL batch format, or - for stdin."
        ),
    ],
    target: Annotated[
        Path, typer.Option("--output-file", "-o", help="The file that results are added to.")
    ],
    served_model_name: Annotated[
        str | None, typer.Option(help="The name that requests use. By default, MODEL.")
    ] = None,
    lora_modules: LoraModules = None,
    retry_errors: Annotated[
        bool, typer.Option("--retry-errors", help="Run again the lines that have error entries.")
    ] = False,
) -> None:
    """Answer a file of requests. After Ctrl-C or a kill, the same command goes on."""
    from braze.batch.job import open_batch
    from braze.llm.parallel.torchrun import launched_as
    from braze.server.catalog import Catalog

    if works_for_rank_zero(load):
        return
    model = load.keywords["model"]
    name = served_model_name or model
    adapters = lora_requests(lora_modules or [], name)
    names = {name, *(each.lora_name for each in adapters)}
    with open_batch(source, target, model, names, retries_errors=retry_errors) as job:
        plan = job.plan
        if done := plan.succeeded + plan.failed:
            _say(f"{target} has entries for {done:,} of {plan.total:,} lines")
        try:
            if plan.pending or launched_as():  # Under torchrun, other ranks wait for this one.
                with load() as llm, _progress(job) as update:
                    job.run(llm, Catalog(llm, name, adapters), update)
        except KeyboardInterrupt:
            _say("stopped; the same command goes on from here")
            raise
    _say(f"{plan.succeeded:,} succeeded and {plan.failed:,} failed; see {target}")
    if job.first_error:
        _say(f"the first error: {job.first_error}")
    elif plan.failed:
        _say("the errors are an earlier run's; --retry-errors runs those lines again")
    if not plan.succeeded:
        raise typer.Exit(1)


def _say(text: str) -> None:
    print(f"braze: {escaped(text)}", file=sys.stderr, flush=True)


@contextmanager
def _progress(job: "Batch") -> Iterator[Callable[[], None]]:
    """A bar at a terminal, and otherwise a line now and then."""
    plan, began = job.plan, time.monotonic()
    total, at_first, logged = plan.total, len(plan.pending), began

    def figures() -> str:
        seconds, left = max(time.monotonic() - began, 1e-3), len(plan.pending)
        text = f"{total - left:,} of {total:,} lines, {plan.failed:,} failed"
        if left < at_first:
            remaining = timedelta(seconds=round(left * seconds / (at_first - left)))
            text += f", {job.tokens / seconds:,.0f} tokens/s"
            text += f", {remaining} left" if left else f", in {seconds:,.1f} s"
        return text

    def log() -> None:
        nonlocal logged
        if time.monotonic() >= logged + _LOG_SECONDS:
            logged = time.monotonic()
            _say(figures())

    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TimeElapsedColumn

        columns = BarColumn(20), TimeElapsedColumn(), "{task.description}"
        console = Console(stderr=True)
        with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
            task = bar.add_task(figures(), total=total, completed=total - at_first)
            yield lambda: bar.update(
                task, description=figures(), completed=total - len(plan.pending)
            )
    else:
        _say(figures())
        yield log
    _say(figures())
