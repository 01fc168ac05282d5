"""Lets benchmark processes start side by side, and then time their work one after another."""

import contextlib
import faulthandler
import fcntl
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def taking_turns(start_limit: float) -> Iterator[Callable[[], None]]:
    """Yield a function that waits until no other process in such a block is starting or timing.

    A process that has not called it after `start_limit` seconds prints its stack and exits, so that the others go on.
    """
    with open(__file__) as lock:

        def wait_for_turn() -> None:
            faulthandler.cancel_dump_traceback_later()
            fcntl.flock(lock, fcntl.LOCK_UN)
            fcntl.flock(lock, fcntl.LOCK_EX)

        fcntl.flock(lock, fcntl.LOCK_SH)
        faulthandler.dump_traceback_later(start_limit, exit=True)
        yield wait_for_turn
