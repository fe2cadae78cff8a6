"""What is guessed, and how much of it a step takes. Times are made up, so no clock is read."""

import math
from itertools import islice, pairwise

import pytest

from braze.llm.engine.speculation.costs import MOST_SHAPES, StepCosts
from braze.llm.engine.speculation.forced import ForcedTokens
from braze.llm.engine.speculation.ngrams import Ngrams
from tests.llm.checkpoints import random_tokens


def guesses(prompt, output, count=4):
    return list(islice(Ngrams(prompt, prompt + output).guesses(), count))


def tokens_of(pairs):
    return [token for token, _ in pairs]


def test_the_longest_match_goes_on_and_is_trusted_more():
    prompt = [1, 2, 3, 4, 5, 6, 7, 8, 9, 4, 20, 21, 22, 23]
    long, short = guesses(prompt, [1, 2, 3, 4]), guesses(prompt, [4])
    assert (tokens_of(long), tokens_of(short)) == ([5, 6, 7, 8], [20, 21, 22, 23])
    assert long[0][1] > 2 * short[0][1]
    assert guesses(prompt, [99]) == []


def test_an_answer_that_repeats_itself_is_drafted_past_its_end():
    assert tokens_of(guesses([0], [1, 2, 3, 1, 2], 7)) == [3, 1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize("edit", [[99], [98, 99, 11], [12]], ids=["replace", "insert", "delete"])
def test_a_copy_is_taken_up_again_after_an_edit(edit):
    prompt = [*range(1, 30), 11, 12, 70, 12, 71, 11, 72]  # Later occurrences would mislead.
    following = 11 if edit == [99] else edit[-1] + 1
    assert tokens_of(guesses(prompt, [*range(1, 10), *edit], 2)) == [following, following + 1]


def test_matches_in_random_text_lose_their_trust():
    assert guesses(random_tokens(2000), random_tokens(200, seed=1))[0][1] < 0.05


def test_forced_text_is_cut_at_the_longest_token_that_fits_every_way_on():
    texts = [b"n", b"na", b"name", b'name"', b"names", b"x"]
    guess = ForcedTokens(texts.__getitem__).guess
    assert [guess(bytes([bits])) for bits in (0b111, 0b1111, 0b11111, 0b100111)] == [2, 3, 2, None]


def run(costs, seconds, rate, steps, sequences=1, recording=0.0):
    """The length of each step's drafts, if a token is right at `rate`. And the time in all."""
    expected = [sum(rate**n for n in range(count + 1)) for count in range(16)]
    gains = [math.log(y / x) for x, y in pairwise(expected)]
    lengths, total = [], 0.0
    for _ in range(steps):
        ranked = sorted(gains * sequences, reverse=True)
        is_plain = costs.needs_plain_step(sequences)
        extra = 0 if is_plain else costs.choose(costs.prices(sequences), 0, ranked, 0.0)
        is_replay = (sequences, extra) in costs._measured or not extra
        took = seconds(sequences + extra) + recording * (not is_replay)
        costs.observe(sequences, extra, took, is_replay=is_replay)
        lengths.append(extra)
        total += took
    return lengths, total


def test_drafts_grow_as_far_as_rows_are_cheap():
    assert run(StepCosts(15), lambda rows: max(rows / 6, 1), 0.8, 100)[0][-20:] == [5] * 20
    assert run(StepCosts(15), lambda rows: 1 + rows / 500, 0.95, 100)[0][-20:] == [15] * 20


@pytest.mark.parametrize(("sequences", "rate"), [(1, 0.7), (16, 0.9)])
def test_drafts_stop_where_a_row_costs_what_a_token_is_worth(sequences, rate):
    lengths, total = run(StepCosts(15), float, rate, 1000, sequences)
    assert not any(lengths[100:])
    assert total < 1.03 * 1000 * sequences


def test_drafts_start_again_once_rows_have_become_cheap():
    costs = StepCosts(15)
    assert not run(costs, float, 0.7, 100)[0][-1]
    assert max(run(costs, lambda _: 1.0, 0.7, 4300)[0][-2:]) > 3


def test_a_slow_recording_waits_until_it_would_have_paid():
    costs = StepCosts(15)
    run(costs, lambda _: 1.0, 0.1, 10, recording=100.0)
    lengths, _ = run(costs, lambda _: 1.0, 0.99, 60)
    assert 5 < lengths.index(15) < 40


def test_few_shapes_are_remembered():
    costs = StepCosts(15)
    for sequences in range(1, 40):
        for extra in range(1, 9):
            costs.observe(sequences, extra, 1.0, is_replay=False)
    assert len(costs._measured) == MOST_SHAPES
