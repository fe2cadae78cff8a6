"""The driver's side of its connections to the ranks."""

import time
import weakref
from contextlib import closing, suppress

import pytest

from braze import errors
from braze.llm.parallel.link import Link, Listener, connect
from braze.llm.parallel.messages import Failed, Warned
from braze.llm.parallel.ranks import Ranks


def test_a_slow_rank_gets_all_that_was_sent_before_closing():
    sizes = []

    def take_slowly(message):
        time.sleep(0 if sizes else 1.2)
        sizes.append(len(message.text))

    with closing(Listener("127.0.0.1")) as listener:
        rank = Link(connect(listener.address, 0, 10), take_slowly, 10)
        driver = Link(listener.accept()[1], print, 10)
    sent = [1, 64 << 20, 2]  # More than the sockets' buffers hold.
    for size in sent:
        driver.send(Warned("a" * size))
    driver.close()
    assert rank.ended.wait(10)
    assert sizes == sent


def test_a_failure_does_not_keep_its_callers_alive():
    ranks = Ranks(10, None)
    ranks.close(errors.RankError("rank 1 died"))

    def call():
        local = {1}
        with suppress(errors.RankError):
            ranks.check()
        return weakref.ref(local)

    assert call()() is None


def test_a_rank_that_stops_while_starting_is_blamed_and_not_its_witness():
    ranks = Ranks(0.8, None)
    with closing(Listener("127.0.0.1")) as listener, connect(listener.address, 1, 10):
        witness = Link(connect(listener.address, 0, 10), lambda _: None, 0.1)
        ranks.gather(listener, 2)
        witness.send(Failed.of(errors.RankError("Wait timeout")))
        with pytest.raises(errors.RankError, match="rank 1 was silent"):
            ranks.receive()
