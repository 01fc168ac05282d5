"""The options of `generate` that say how the next token is chosen."""

import math
from dataclasses import dataclass
from typing import Any

from moe_backends.base.checks import check_int, check_positive

_MIN_TEMPERATURE = 1e-5  # a lower one means greedy decoding, since dividing the logits by it could overflow


@dataclass(frozen=True)
class Sampling:
    """Each field is None if its option was not given."""

    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise ValueError(f"--temperature must be finite and at least 0, got {self.temperature}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"--top-p must be above 0 and at most 1, got {self.top_p}")
        if self.top_k is not None:
            check_int("--top-k", self.top_k, 0)
        if self.min_p is not None and not 0 <= self.min_p <= 1:
            raise ValueError(f"--min-p must be from 0 to 1, got {self.min_p}")
        if self.repetition_penalty is not None:
            check_positive("--repetition-penalty", self.repetition_penalty)
        if self.seed is not None:
            check_int("--seed", self.seed, 0, 2**64 - 1)

    @property
    def is_greedy(self) -> bool:
        if self.temperature is not None:
            return self.temperature < _MIN_TEMPERATURE
        return self.top_p is None and self.top_k is None and self.min_p is None

    def keywords(self, generation_config: Any) -> dict[str, Any]:
        """Return the keywords for transformers' `generate`. The model's `generation_config` supplies the others."""
        keywords: dict[str, Any] = {"do_sample": not self.is_greedy, "repetition_penalty": self.repetition_penalty}
        if not self.is_greedy:
            # If neither the user nor the model sets top_k, transformers would silently use 50. 0 turns it off.
            top_k = (generation_config.top_k or 0) if self.top_k is None else self.top_k
            keywords |= {"temperature": self.temperature, "top_p": self.top_p, "top_k": top_k, "min_p": self.min_p}
        return {name: value for name, value in keywords.items() if value is not None}
