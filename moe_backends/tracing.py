"""Numbers that select a kernel, as `torch.compile` must see them."""

from typing import Any

import torch


def constants(*values: Any) -> tuple[Any, ...]:
    """The values, with sizes and floats that the compiler had made dynamic fixed again and guarded."""
    if not torch.compiler.is_compiling():
        return values
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import, and only the compiler needs it

    return tuple([guard_scalar(value) if isinstance(value, (int, float)) else value for value in values])
