"""The layouts in which an adapter's expert factors can be stored."""

import enum


class Layout(enum.StrEnum):
    """How an adapter file names and shapes its expert factors.

    Each member gives the part of the name after `experts.`, and the shapes of gate's A and B. The outer factors are
    those that touch the hidden size: A of gate and up, and B of down.
    """

    PER_EXPERT = "per-expert"
    """`{e}.gate_proj`: [r, H] and [I, r]. A shared factor is repeated."""
    FUSED = "fused"
    """PEFT's `target_parameters`, with gate and up in `base_layer`: [E r, H] and [2I, r E]."""
    SHARED_OUTER = "shared-outer"
    """SGLang's: A under `gate_proj`, [1, r, H], and B under `{e}.gate_proj`, [I, r]."""
    STACKED_3D = "stacked-3d"
    """`FUSED` with separate expert and rank axes: [E, r, H] and [2I, r, E]."""
    MOE_SHARED_LORAS = "moe-shared-loras"
    """vLLM's with `enable_moe_shared_loras`. Under `w1`: [1, r, H] and [E, I, r]."""

    @classmethod
    def _missing_(cls, value: object) -> "Layout":
        for layout in cls:
            if layout.value == str(value).lower().replace("_", "-"):
                return layout
        raise ValueError(f"layout must be one of {', '.join(cls)}; got {value!r}")

    @property
    def fuses_gate_and_up(self) -> bool:
        return self in (Layout.FUSED, Layout.STACKED_3D)

    @property
    def shares_outer(self) -> bool:
        return self in (Layout.SHARED_OUTER, Layout.MOE_SHARED_LORAS)

    @property
    def is_read_by_peft(self) -> bool:
        return self in (Layout.PER_EXPERT, Layout.FUSED)
