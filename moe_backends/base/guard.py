"""Keeping calls away from a change of state, on other threads and on other streams."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from threading import get_ident
from typing import Any

import torch


class Guard:
    """A readers-writer lock, under which any number of calls may run at once and a change runs alone.

    A call takes no lock unless a change is under way. It registers itself and then looks for a change, while a change
    announces itself and then looks for calls, so at least one of the two sees the other.
    """

    def __init__(self) -> None:
        self._calls: dict[object, int] = {}  # the thread of each call
        self._changer: int | None = None
        self._lock = threading.Lock()
        self._queue = threading.Lock()  # held while waiting for `_lock`, so that a run of changes cannot starve a call

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, ()

    def enter(self, call: object) -> None:
        """Start a call, once any change on another thread has ended. Use this inside the `try` that ends with `leave`.

        `call` is any hashable object that no other running call uses. Calls may be nested.
        """
        self._calls[call] = thread = get_ident()
        if self._changer is not None and self._changer != thread and self._calls_of(thread) == [call]:
            del self._calls[call]
            with self._queue, self._lock:
                self._calls[call] = thread

    def leave(self, call: object) -> None:
        self._calls.pop(call, None)

    def leave_ended(self, is_running: Callable[[Any], bool]) -> None:
        """End the calls, on any thread, that stopped without reaching `leave`."""
        for call in self._calls.copy():
            if not is_running(call):
                self.leave(call)

    @contextlib.contextmanager
    def changing(
        self,
        devices: Iterable[torch.device],
        is_running: Callable[[Any], bool] = lambda call: True,
        finish: Callable[[], None] = lambda: None,
    ) -> Iterator[None]:
        """Run a change alone. A thread may nest changes, and may make one in the middle of its own call.

        The change starts after all earlier work on `devices`, on any stream, and ends once its own work is done.
        A caller that cannot always `leave` passes `is_running`, which says whether a call is still under way.
        `finish` is the last step of the outermost change, even of one that fails.
        """
        thread = get_ident()
        if self._changer == thread:
            yield
            return
        devices, suspended = set(devices), {call: self._calls.pop(call) for call in self._calls_of(thread)}
        with self._queue, self._lock:  # let the threads that are already waiting go first
            pass
        with self._lock:  # An `ExitStack` would keep the lock for good if Ctrl-C arrived in its own `__exit__`.
            try:
                self._changer = thread
                while any(map(is_running, self._calls.copy())):
                    time.sleep(1e-4)
                _synchronize(devices)
                yield
            finally:
                try:
                    finish()
                    _synchronize(devices)
                finally:
                    self._changer = None
                    self._calls.update(suspended)

    def _calls_of(self, thread: int) -> list[object]:
        return [call for call, owner in self._calls.copy().items() if owner == thread]


def _synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        module = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
        if module and not getattr(module, "is_current_stream_capturing", bool)():  # a capture forbids it
            module.synchronize(device)
