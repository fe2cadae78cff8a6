"""The threads on which bodies are parsed and checked, so that slow ones hold up no others."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Literal, NamedTuple, TypeVar

from braze.errors import BrazeError
from braze.server import limits
from braze.server.bodies import parse_json
from braze.server.encoding import Json
from braze.server.errors import ApiError

T = TypeVar("T")
Pool = Literal["small", "large", "grammars", "images"]

# From the quickest work to the slowest. None is Python's default. Parsed, a body can take many
# times its size, so large ones take turns.
_THREADS: dict[Pool, int | None] = {"small": None, "large": 1, "grammars": 4, "images": 1}
_STACK_BYTES = 16 << 20
_this_thread = threading.local()


class _WrongPoolError(Exception):
    pass


class _Move(NamedTuple):
    pool: Pool


def move_to(pool: Pool) -> None:
    """Call this before slow work. In a pool for quicker work, it starts the request again."""
    order = list(_THREADS)
    current = getattr(_this_thread, "pool", pool)  # `braze batch` has no pools.
    if order.index(current) < order.index(pool):
        raise _WrongPoolError(pool)


class Workers:
    def __init__(self) -> None:
        # A grammar that has passed its trial fits this. Under `ulimit -s unlimited`, a thread
        # would get only 2 MB.
        threading.stack_size(_STACK_BYTES)
        self._pools = {
            pool: ThreadPoolExecutor(count, f"braze-{pool}", setattr, (_this_thread, "pool", pool))
            for pool, count in _THREADS.items()
        }
        self._parsing_large_body = threading.Lock()

    async def prepare(self, data: bytearray, prepare: Callable[[Json], T]) -> T:
        """What `prepare` makes of the body. A request waits as bytes, which the budget counts."""
        run = asyncio.get_running_loop().run_in_executor
        is_large = len(data) > limits.SMALL_BODY_BYTES
        outcome: T | ApiError | _Move = _Move("large" if is_large else "small")
        while isinstance(outcome, _Move):
            outcome = await run(self._pools[outcome.pool], self._attempt, data, prepare, is_large)
        if isinstance(outcome, ApiError):
            raise ApiError.of(outcome)
        return outcome

    def _attempt(
        self, data: bytearray, prepare: Callable[[Json], T], is_large: bool
    ) -> T | ApiError | _Move:
        """A refusal is returned and not raised, so that what was parsed is freed at once."""
        try:
            with self._parsing_large_body if is_large else nullcontext():
                fields = parse_json(data)
            return prepare(fields)
        except _WrongPoolError as wrong:
            return _Move(*wrong.args)
        except (ApiError, BrazeError) as error:
            return ApiError.of(error)
