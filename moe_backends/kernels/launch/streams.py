"""An auxiliary stream on which the shared expert overlaps the routed experts inside a CUDA graph.

It is used only during capture. In an eager call, switching streams costs the host more than the device gains.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

Join = Callable[[], None]
"""Makes the current stream wait for the auxiliary stream."""


def is_captured(x: torch.Tensor) -> bool:
    return x.is_cuda and x.device.index == torch.cuda.current_device() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def on_aux_stream(work: Callable[[], torch.Tensor]) -> Iterator[tuple[torch.Tensor, Join]]:
    """Run `work` on the auxiliary stream, and yield its result and a `Join`.

    The result may be read only after the join, and only until the `with` block ends.
    """
    main = torch.cuda.current_stream()
    aux_stream = _aux_stream_for(main)
    aux_stream.wait_stream(main)
    try:
        with torch.cuda.stream(aux_stream):
            result = work().contiguous()
        yield result, functools.partial(main.wait_stream, aux_stream)
    except BaseException:
        main.wait_stream(aux_stream)  # or ending the capture would fail and hide this error
        raise
    # The result's memory returns to the auxiliary stream's pool. Torch may give that stream to other code, which must
    # not reuse the memory while the main stream still reads it.
    aux_stream.wait_stream(main)


@functools.cache
def _aux_stream_for(main: torch.cuda.Stream) -> torch.cuda.Stream:
    """Return a high-priority stream, so that its few programs do not queue behind the routed experts' many."""
    return torch.cuda.Stream(main.device, priority=-1)
