"""The threads that check requests."""

import threading

from braze.llm.sampling import trial
from braze.server.workers import Workers


def test_threads_have_more_stack_than_a_grammars_trial():
    before = threading.stack_size(1 << 20)
    Workers()
    assert threading.stack_size(before) >= 2 * trial._STACK_BYTES
