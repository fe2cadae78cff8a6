"""One run of a batch, from the two paths to a plan that is carried out."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from braze.batch.plan import Plan, make_plan
from braze.batch.requests import open_requests, read_lines
from braze.batch.results import Result, ResultFile
from braze.batch.runner import Runner
from braze.errors import ArgumentError, StateError
from braze.llm import LLM
from braze.server.catalog import Catalog


class Batch:
    def __init__(self, source: Path, requests: TextIO, output: ResultFile, plan: Plan) -> None:
        self.plan = plan  # It is kept up to date.
        self.tokens = 0
        self.first_error: str | None = None
        self._source, self._requests, self._output = source, requests, output

    def run(self, llm: LLM, catalog: Catalog, on_step: Callable[[], object]) -> None:
        plan, output = self.plan, self._output

        def deliver(results: list[Result]) -> None:
            if results:
                output.append(results)
            for result in results:
                self._count(result)
            on_step()

        lines = (line for line in read_lines(self._requests) if line.digest in plan.pending)
        Runner(llm, catalog).run(lines, deliver)
        output.sync()
        if plan.pending:
            raise StateError(f"{self._source} changed while it was read; run the command again")

    def _count(self, result: Result) -> None:
        self.plan.pending.remove(result.digest)
        self.tokens += result.tokens
        if result.error is None:
            self.plan.succeeded += 1
            return
        self.plan.failed += 1
        name = "" if "line" in result.error else f"{result.custom_id!r:.80}: "
        self.first_error = self.first_error or name + result.error["message"]


@contextmanager
def open_batch(
    source: Path, target: Path, model: str, names: Collection[str], *, retries_errors: bool = False
) -> Iterator[Batch]:
    """Checks both files, and holds `target` against other runs.

    `model` is where the weights come from, and `names` are what requests may call them.
    """
    folder = Path(model).expanduser()
    output = ResultFile(target, str(folder.resolve()) if folder.exists() else model)
    with open_requests(source) as requests:
        if target.exists() and source.exists() and target.samefile(source):
            raise ArgumentError(f"{target} is the input too; give another output")
        with output.locked():
            lines = read_lines(requests)
            plan = make_plan(source, lines, output, names, retries_errors=retries_errors)
            output.repair(plan.outdated)
            yield Batch(source, requests, output, plan)
