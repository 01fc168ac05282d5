"""Where the first decode launch leaves the routes for the later ones."""

import triton
import triton.language as tl


@triton.jit
def route_buffers(activated: tl.tensor, routes: tl.tensor, SIZE_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to the ids and weights that follow the activations in one allocation.

    Each separate allocation would cost the host microseconds.
    """
    ids = (activated + routes * ((SIZE_N + 1) // 2 * 2)).to(tl.pointer_type(tl.int32))
    return ids, (ids + routes).to(tl.pointer_type(tl.float32))
