"""`Offload`, the argument that keeps a layer's routed experts in host memory."""

from dataclasses import dataclass

from moe_backends.base.checks import check_int


@dataclass(frozen=True)
class Offload:
    """Keep the routed experts in host memory, and run them on the CPU while the accelerator runs a few of them.

    Attributes:
        resident_experts: The number of experts that have a copy on the accelerator, and run there.
        stream_tokens: From this many tokens on, a call copies the other experts to the accelerator too, a few at a
            time. By default it is the count from which that is measured to be faster on this machine.
    """

    resident_experts: int = 0
    stream_tokens: int | None = None

    def __post_init__(self) -> None:
        check_int("resident_experts", self.resident_experts, 0)
        if self.stream_tokens is not None:
            check_int("stream_tokens", self.stream_tokens, 1)
