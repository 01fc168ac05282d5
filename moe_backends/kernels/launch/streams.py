"""A second branch in a CUDA graph, for work that the device can do meanwhile.

Only a capture gets one. In an eager call the host would take longer over the streams than the device would gain.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

Join = Callable[[], None]
"""Makes the current stream wait for a branch."""


def is_captured(x: torch.Tensor) -> bool:
    return x.is_cuda and x.device.index == torch.cuda.current_device() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def on_branch(work: Callable[[], torch.Tensor]) -> Iterator[tuple[torch.Tensor, Join]]:
    """Yields the result of `work`, which may be read from the join until the block ends."""
    main = torch.cuda.current_stream()
    branch = _branch_of(main)
    branch.wait_stream(main)
    try:
        with torch.cuda.stream(branch):
            result = work().contiguous()
        yield result, functools.partial(main.wait_stream, branch)
    except BaseException:
        main.wait_stream(branch)  # or the capture could not be ended, and its error would hide this one
        raise
    # The result's memory goes back to the branch. Torch may deal that stream to others, who must not overtake a reader.
    branch.wait_stream(main)


@functools.cache
def _branch_of(main: torch.cuda.Stream) -> torch.cuda.Stream:
    """Of high priority, since its few programs would otherwise queue behind the routed experts' many."""
    return torch.cuda.Stream(main.device, priority=-1)
