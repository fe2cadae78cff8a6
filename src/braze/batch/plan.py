"""What is left to do: the input, held against what the output already has."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from braze.batch.requests import CustomId, Line
from braze.batch.results import ResultFile
from braze.errors import ArgumentError


@dataclass
class Plan:
    pending: set[str]  # the digests of lines that have no entry
    outdated: set[int]  # The output's lines that hold errors which no longer stand.
    succeeded: int = 0
    failed: int = 0

    @property
    def total(self) -> int:
        return len(self.pending) + self.succeeded + self.failed


def make_plan(
    source: Path,
    lines: Iterable[Line],
    output: ResultFile,
    models: Collection[str],
    *,
    retries_errors: bool,
) -> Plan:
    """Raises if the two files do not belong together. It changes neither."""
    digests, numbers = _survey(source, lines, models)
    plan, is_related, stranger = Plan(set(digests), set()), False, None
    for entry in output.read():
        is_current = entry.is_of_this_model and entry.digest in digests
        number = None if entry.custom_id is None else numbers.get(entry.custom_id)
        is_related = is_related or number is not None
        if entry.is_error and (retries_errors or not is_current):
            plan.outdated.add(entry.number)
        elif is_current and entry.digest in plan.pending:
            plan.pending.remove(entry.digest)
            plan.failed += entry.is_error
            plan.succeeded += not entry.is_error
        elif not entry.is_of_this_model:
            raise ArgumentError(f"{output.path} holds another model's results; give another output")
        elif not is_current and number is not None:
            raise ArgumentError(
                f"line {number} of {source} is not the request that line {entry.number} of "
                f"{output.path} answers, though both have the custom_id {entry.custom_id!r:.80}; "
                "delete that result to have it made again, or give another output"
            )
        if entry.custom_id is not None:
            stranger = entry.custom_id
    if stranger is not None and not is_related:
        raise ArgumentError(
            f"{output.path} holds another job's results: {source} has none of their custom_ids, "
            f"such as {stranger!r:.80}; give another output"
        )
    return plan


def _survey(
    source: Path, lines: Iterable[Line], models: Collection[str]
) -> tuple[set[str], dict[CustomId, int]]:
    """Each line's digest, and the number of each custom_id's line.

    A file of which no line could succeed is refused whole, before a model takes its time to load.
    """
    digests: set[str] = set()
    numbers: dict[CustomId, int] = {}
    has_request, problem, other_model = False, "it is empty", None
    for line in lines:
        if line.problem and not digests:
            problem = f"line {line.number}: {line.problem.message}"
        digests.add(line.digest)
        if line.custom_id is not None:
            numbers[line.custom_id] = line.number
        model = line.body.get("model")
        if isinstance(model, str) and model not in models:
            other_model = model
        elif line.problem is None:
            has_request = True
    if has_request:
        return digests, numbers
    if other_model is not None:
        raise ArgumentError(
            f"the requests in {source} ask for another model; to answer them with this one, add "
            f"--served-model-name {other_model!r:.200}"
        )
    raise ArgumentError(
        f"{source} holds no request ({problem}); each line must be a JSON object, in UTF-8, with "
        "a custom_id, a url and a body"
    )
