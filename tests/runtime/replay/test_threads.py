"""Looking at the program's other threads must not disturb it."""

import gc
import subprocess
import sys

import pytest

from gradlint.runtime.replay.threads import others_may_use

# Each threshold starts the collector at another allocation, with a thread-local to free.
AMID_GARBAGE = """
import gc, threading
from gradlint.runtime.replay.threads import others_may_use

for threshold in range(1, 40):
    gc.collect(0)
    gc.set_threshold(10_000)
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    gc.set_threshold(threshold)
    assert not others_may_use()
"""


def test_a_collection_at_any_moment_causes_no_deadlock():
    assert subprocess.run([sys.executable, "-c", AMID_GARBAGE], timeout=120).returncode == 0


@pytest.mark.parametrize("is_collecting", [True, False])
def test_the_collector_is_left_as_the_program_set_it(is_collecting):
    (gc.enable if is_collecting else gc.disable)()
    try:
        others_may_use()
        assert gc.isenabled() == is_collecting
    finally:
        gc.enable()
