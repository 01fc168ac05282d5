"""Changing a method of another library, where it offers no callback."""

import functools
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]


def wrap_method(owner: object, name: str, replacement: Method) -> None:
    """Replace a class's method, or a module's function, by a function that takes the old one first."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return replacement(stock, *arguments, **keywords)

    setattr(owner, name, method)
