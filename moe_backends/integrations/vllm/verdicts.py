"""What became of a layer."""

from typing import NamedTuple


class Declined(Exception):
    """The layer stays with vLLM. The message says why."""


class Verdict(NamedTuple):
    """`detail` is the backend and the format of a layer that is taken, and otherwise the reason."""

    taken: bool
    detail: str
