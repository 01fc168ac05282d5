"""Stopping a change half way."""

import itertools
import sys
import threading

from torch.overrides import TorchFunctionMode


class Interrupting(TorchFunctionMode):
    """Raises `error` in place of this thread's operator number `count`."""

    def __init__(self, count, error):
        super().__init__()
        self.left, self.error = count, error

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ not in ("__get__", "_set_grad_enabled"):
            self.left -= 1
            if self.left == -1:
                raise self.error
        return function(*arguments, **keywords or {})


def check_ctrl_c_blocks_no_thread(changing):
    """Interrupt the context `changing()` at each point where Python runs signal handlers, then use it on a thread."""

    def change():
        with changing():
            pass

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(points) == count:
            raise KeyboardInterrupt

    for count in itertools.count():
        points = itertools.count()
        try:
            sys.setprofile(interrupt)
            change()
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            pass
        (other := threading.Thread(target=change, daemon=True)).start()
        other.join(10)
        assert not other.is_alive(), count
    assert count > 5
