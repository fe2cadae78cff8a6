"""The scheduler's part of speculation: which drafts a step gets, and what is learned from it."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from braze.llm.cache.manager import CacheManager
from braze.llm.engine.plan import Chunk, StepPlan, StepResult
from braze.llm.engine.sequence import Sequence
from braze.llm.engine.speculation.acceptance import AcceptanceRates
from braze.llm.engine.speculation.costs import Prices, StepCosts, smoothed
from braze.llm.engine.speculation.draft import Draft, agreeing
from braze.llm.engine.speculation.drafter import Drafter
from braze.llm.engine.speculation.forced import ForcedTokens
from braze.llm.engine.speculation.ngrams import Ngrams
from braze.llm.limits import MAX_STEP_SEQUENCES

# Kinds of guess: a drafter's, by its confidence in fifths; any of a drafter's; and a grammar's.
_PRIORS = 0.22, 0.43, 0.58, 0.85, 0.97, 0.7, 0.8
_CONFIDENCES, _ANY, _FORCED = 5, 5, 6
_SURE_ENOUGH = 0.85  # A free guess that is this likely spares the drafter its work.
_UNMEASURED_DRAFTER = 0.1  # its step, over the target's


class _Record(NamedTuple):
    ngrams: Ngrams
    guesses: AcceptanceRates


class Speculator:
    """N-grams and grammars guess for nothing. A `drafter` guesses where they do not know."""

    def __init__(
        self,
        cache: CacheManager,
        longest_draft: int,
        token_bytes: Callable[[int], bytes],
        drafter: Drafter | None = None,
    ) -> None:
        self._cache, self._longest_draft = cache, longest_draft
        self.drafter = drafter  # Any thread may drop it, to close the engine.
        self.costs, self._forced = StepCosts(longest_draft), ForcedTokens(token_bytes)
        self.drafted = self.accepted = 0
        self._records: dict[Sequence, _Record] = {}
        self._unchecked: dict[Sequence, Draft] = {}
        self._drafter_seconds: dict[int, float] = {}  # of a step, by the count of sequences
        self._drafting_seconds = 0.0  # for the step under way

    def add_drafts(self, chunks: Mapping[Sequence, Chunk]) -> None:
        """Extend the chunks of a step that only decodes, between `reserve` and `commit`."""
        rows = sum(len(each.token_ids) for each in chunks.values())
        if rows > MAX_STEP_SEQUENCES or any(each.task != "sample" for each in chunks.values()):
            return
        prices, redone = self.costs.prices(len(chunks)), rows - len(chunks)
        for chunk in chunks.values() if redone else ():
            chunk.task = "verify"
        # A sure token gains the most: it doubles its sequence's speed.
        if prices.per_row >= math.log(2) or self.costs.needs_plain_step(len(chunks)):
            return
        # In a pipeline, one that was pre-empted in flight may yet get tokens from that step.
        ready = (each for each in chunks if not each.steps_in_flight)
        drafts, drafter = [self._free_draft(each, prices.per_row) for each in ready], self.drafter
        overhead = self._add_guesses(drafter, drafts, prices, redone) if drafter else 0.0
        self._unchecked.update((each.sequence, each) for each in drafts if each.guesses)
        ranked = sorted(
            (-gain, place)
            for place, draft in enumerate(drafts)
            if draft.tokens
            for gain in self._gains(draft, chunks[draft.sequence], prices)
        )
        if not ranked:
            return
        count = self.costs.choose(prices, redone, [-loss for loss, _ in ranked], overhead)
        for place, length in Counter(place for _, place in ranked[:count]).items():
            self._extend(chunks[drafts[place].sequence], drafts[place], length)

    def complete(
        self, plan: StepPlan, chunks: Mapping[Sequence, Chunk], result: StepResult, seconds: float
    ) -> float:
        """Once the sequences have their tokens. Returns the step's time without a drafter's."""
        seconds, self._drafting_seconds = seconds - self._drafting_seconds, 0.0
        rows, count = sum(len(each.token_ids) for each in plan.chunks), len(plan.chunks)
        if count and rows == sum(each.draws for each in plan.chunks):
            self.costs.observe(count, rows - count, seconds, is_replay=result.is_replay)
        for sequence, chunk in chunks.items():
            known = chunk.known_end
            if chunk.drafts:
                drafts = chunk.token_ids[-len(chunk.drafts) :]
                end = known + agreeing(drafts, sequence.token_ids[known:-1])
                self._cache.accept(sequence.cache, chunk.start, end, is_whole=end == chunk.end)
                self.drafted += len(drafts)
                self.accepted += end - known
            if draft := self._unchecked.pop(sequence, None):
                self._check_guesses(draft, sequence.token_ids[known:])
        if drafter := self.drafter:
            drafter.follow(chunks)
        return seconds

    def forget(self, sequence: Sequence) -> None:
        """It has given up its pages."""
        self._records.pop(sequence, None)
        self._unchecked.pop(sequence, None)
        if drafter := self.drafter:
            drafter.forget(sequence)

    def clear(self) -> None:
        self._records, self._unchecked, self._drafting_seconds = {}, {}, 0.0
        if drafter := self.drafter:
            drafter.clear()

    def _free_draft(self, sequence: Sequence, least_gain: float) -> Draft:
        record = self._records.get(sequence)
        if record is None:
            ngrams = Ngrams(sequence.prompt_ids, sequence.token_ids)
            record = self._records[sequence] = _Record(ngrams, AcceptanceRates(_PRIORS))
        draft = Draft(sequence, min(self._longest_draft, self._cache.draft_room(sequence.cache)))
        repeats, lookahead = record.ngrams.guesses(), draft.lookahead
        least_first = _SURE_ENOUGH if self.drafter else 0.0
        while draft.is_open:
            token, rate = next(repeats, (None, 0.0))
            if lookahead and lookahead.mask:
                rate = rate if token is not None and lookahead.allows(token) else 0.0
                forced_rate = record.guesses.rates[_FORCED]
                forced = self._forced.guess(lookahead.mask) if rate < forced_rate else None
                if forced is not None:
                    repeats = repeats if forced == token else iter(())
                    draft.guesses[len(draft.tokens)] = forced, _FORCED
                    token, rate = forced, forced_rate
            if token is None or (rate < least_first and not draft.tokens):
                break
            draft.add(token, rate, least_gain)
        return draft

    def _add_guesses(
        self, drafter: Drafter, drafts: list[Draft], prices: Prices, rows: int
    ) -> float:
        """Step the drafter while that is likely to pay. Returns its time, in plain steps."""
        plain, overhead = self.costs.plain_seconds.get(prices.sequences), 0.0
        active = {each: self._records[each.sequence].guesses for each in drafts if not each.tokens}
        for record in active.values():
            record.fade(_ANY, 0.998)  # So a drafter that seemed useless is tried now and then.
        while True:
            hopes = {each: each.gain(active[each].rates[_ANY]) for each in active if each.is_open}
            hopes = {each: gain for each, gain in hopes.items() if gain > prices.per_row}
            first = rows + sum(len(each.tokens) for each in drafts)
            last, seconds = first + len(hopes), self._drafter_seconds.get(len(hopes))
            cost = seconds / plain if seconds and plain else _UNMEASURED_DRAFTER
            if not hopes or last >= len(prices.ratios):
                return overhead
            if sum(hopes.values()) <= prices.between(first, last, overhead, cost):
                if seconds and not overhead:
                    self._drafter_seconds[len(hopes)] *= 0.999  # It may only have been unlucky.
                return overhead
            began = time.perf_counter()
            guesses = drafter.guess(list(hopes))
            took = time.perf_counter() - began
            self._drafting_seconds, overhead = self._drafting_seconds + took, overhead + cost
            if drafter.is_replay and len(guesses) == len(hopes):
                self._drafter_seconds[len(hopes)] = smoothed(seconds, took)
            active = {each: active[each] for each in guesses}
            for draft, (token, confidence) in guesses.items():
                kind = min(int(confidence * _CONFIDENCES), _CONFIDENCES - 1)
                draft.guesses[len(draft.tokens)] = token, kind
                draft.add(token, active[draft].rates[kind], prices.per_row)

    def _gains(self, draft: Draft, chunk: Chunk, prices: Prices) -> list[float]:
        if self._cache.has_recurrent:
            return draft.gains_less_redoing(len(chunk.token_ids), prices.per_row)
        return draft.gains

    def _extend(self, chunk: Chunk, draft: Draft, length: int) -> None:
        cache = draft.sequence.cache
        if self._cache.reserve_drafts(cache, chunk.end + length):
            chunk.task, chunk.drafts = "verify", draft.masks[:length]
            chunk.token_ids += draft.tokens[:length]
            chunk.states = self._cache.draft_states(cache, chunk.start)
        chunk.new_pages += cache.take_new_pages()

    def _check_guesses(self, draft: Draft, tokens: list[int]) -> None:
        """Count each guess that followed only right ones, whether or not the step took it."""
        record, right = self._records[draft.sequence].guesses, agreeing(draft.tokens, tokens)
        for place, (token, kind) in draft.guesses.items():
            if place <= right and place < len(tokens):
                for each in (kind,) if kind == _FORCED else (kind, _ANY):
                    record.count(each, is_hit=token == tokens[place])
