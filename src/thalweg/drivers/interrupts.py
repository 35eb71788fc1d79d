"""Keep Ctrl-C from landing halfway through a step's bookkeeping.

`_signal` is `signal` without its enums, which would add half to the set-up of a small run.
"""

import _signal as signal  # type: ignore[import-not-found]
import ctypes
import os
import sys
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any

_STOPPING = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, n)]
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: None
_Action = ctypes.c_int64 * 32  # room for any system's `struct sigaction`


def _set_handler(number: int, handler: Callable[..., Any]) -> None:
    """Change Python's handler alone. `signal` also resets the system's, and would drop one that
    faulthandler or an extension has put in front of it."""
    _sigaction(number, None, action := _Action())
    signal.signal(number, handler)
    _sigaction(number, action, None)


class Interrupts:
    """While this is open, a signal with a Python handler waits until the owner calls `deliver`.

    It does not wait within calls of the functions in `open_to`, nor when it comes a second time.
    """

    def __init__(self, open_to: Collection[CodeType], is_on: bool) -> None:
        self._open_to, self._owner = open_to, id(sys._getframe(1))
        self._handlers: dict[int, Callable[..., Any]] = {}
        self.waiting: list[int] = []
        self.was_forced = False
        """Whether a second signal has been let into the owner's own code."""
        try:
            for number in _STOPPING if is_on else ():
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    _set_handler(number, self._receive)
        except ValueError:  # this is not the main thread, so no signal reaches it
            self._handlers.clear()

    def deliver(self) -> None:
        while self.waiting:
            number = self.waiting.pop(0)
            self._handlers[number](number, sys._getframe(1))

    def close(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._receive:  # or the user's code has set its own
                _set_handler(number, handler)
        self.deliver()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        caller = frame
        while caller and id(caller) != self._owner and caller.f_code not in self._open_to:
            caller = caller.f_back
        is_in_own_code = caller is not None and id(caller) == self._owner
        if number in self.waiting:
            self.waiting.remove(number)
        elif is_in_own_code:
            self.waiting.append(number)
            return
        self.was_forced = is_in_own_code
        self._handlers[number](number, frame)
        self.was_forced = False
