"""How often guesses come true."""

from collections.abc import Sequence

_PRIOR_TRIALS = 4


class AcceptanceRates:
    """For each kind of guess in one sequence: a prior, until there is a record to go by."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors, self.rates = priors, list(priors)
        self._hits, self._trials = [0.0] * len(priors), [0.0] * len(priors)

    def count(self, kind: int, *, is_hit: bool) -> None:
        self._hits[kind] += is_hit
        self._trials[kind] += 1
        self.fade(kind, 0.98)  # An answer may turn from prose to a quotation, and back.

    def fade(self, kind: int, share: float) -> None:
        """Keep only that share of the record."""
        hits = self._hits[kind] = self._hits[kind] * share
        trials = self._trials[kind] = self._trials[kind] * share
        self.rates[kind] = (hits + _PRIOR_TRIALS * self._priors[kind]) / (trials + _PRIOR_TRIALS)
