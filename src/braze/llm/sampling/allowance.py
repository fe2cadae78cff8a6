"""The CPU time that one request may spend between a server's steps, while all clients wait."""

import time

# A mask usually takes under a millisecond. In an ambiguous grammar, each takes longer.
_SECONDS_PER_STEP, _SECONDS_PER_TOKEN, _SPARE_SECONDS = 0.02, 0.002, 1.0
SPENT = (
    f"the request's grammar or tools keep taking over {_SECONDS_PER_STEP} s a step and "
    f"{_SECONDS_PER_TOKEN} s a token"
)


class TimeAllowance:
    """All of a request's completions draw on one. Once it is spent, it stays so.

    Masks for drafts get as much again. While that is spent there are no drafts, and nothing fails.
    """

    def __init__(self) -> None:
        self.seconds = self.draft_seconds = _SPARE_SECONDS
        self._charged: set[int] = set()  # in this step

    @property
    def is_spent(self) -> bool:
        return self.seconds < 0

    def charge(self, completion: object, began: float) -> None:
        """For one token, whose work began at that `time.thread_time()`."""
        earned = _SECONDS_PER_TOKEN
        if id(completion) in self._charged:  # Its next token counts as the next step.
            self._charged.clear()
            earned += _SECONDS_PER_STEP
        self._charged.add(id(completion))
        self.seconds = min(self.seconds + earned - (time.thread_time() - began), _SPARE_SECONDS)
        self.draft_seconds = min(self.draft_seconds + earned, _SPARE_SECONDS)
