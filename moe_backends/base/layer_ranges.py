"""Writing lists of layer numbers briefly, for logs and reports."""

from collections.abc import Iterable, Sequence


def format_layer_ranges(numbers: Sequence[str]) -> str:
    """Return layer numbers, taken from module names, as sorted ranges such as "{0-3,7}". One alone is unchanged."""
    if len(numbers) == 1:
        return numbers[0]
    return "{" + ",".join(layer_ranges(map(int, numbers))) + "}"


def layer_ranges(numbers: Iterable[int]) -> list[str]:
    """Return the runs of consecutive numbers in order, such as ["0-3", "7"]."""
    found = set(numbers)
    starts = sorted(number for number in found if number - 1 not in found)
    ends = sorted(number for number in found if number + 1 not in found)
    return [f"{start}-{end}" if start < end else str(start) for start, end in zip(starts, ends, strict=True)]
