"""Plain data that a compiled call confirms with one guard.

Before each call, `torch.compile` evaluates guards on every item of every container that the traced code read. A
compiled decode step is bound by the CPU, so their number matters.
"""

from typing import Generic, TypeVar

import torch

_T = TypeVar("_T")


class Constant(Generic[_T]):
    """Nested tuples of numbers, strings and None, which never change."""

    def __init__(self, value: _T) -> None:
        self._value, self._text = value, repr(value)

    def get(self) -> _T:
        return self._value_for(self._text) if torch.compiler.is_compiling() else self._value

    @torch.compiler.assume_constant_result
    def _value_for(self, text: str) -> _T:
        """Return the value. Passing its text adds the guard, which keeps a graph from being reused for other data."""
        return self._value
