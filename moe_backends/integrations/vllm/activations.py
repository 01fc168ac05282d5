"""Maps each of vLLM's activations to the one of ours that computes exactly the same function, if there is one."""

from collections.abc import Mapping
from typing import Any

from moe_backends.config import Activation
from moe_backends.integrations.engine import Unsupported

_FIXED: Mapping[str, Activation] = {
    "silu": Activation("silu"),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "relu2_no_mul": Activation("relu2"),
    "swigluoai": Activation("swiglu_oai", limit=7.0, alpha=1.702),
    "swiglustep": Activation("swiglu_clamp_output", limit=7.0),
}
_PARAMETERIZED = ("silu", "swigluoai_uninterleave")
NAMES = frozenset({*_FIXED, *_PARAMETERIZED})


def activation_of(moe: Any) -> tuple[Activation, bool]:
    """Return our activation for a `FusedMoEConfig`, and whether its gate and up rows are interleaved."""
    name, given = moe.activation.value, (moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta)
    activation = _candidate(name, *given)
    # vLLM's kernels differ in which parameters they honor, so every parameter that is set must match what we compute.
    if activation is not None:
        computed = activation.limit, activation.alpha or 1, 1 if activation.name == "swiglu_oai" else 0
        if all(value is None or value == ours for value, ours in zip(given, computed, strict=True)):
            return activation, name == "swigluoai"
    named = zip(("limit", "alpha", "beta"), given, strict=True)
    options = "".join(f", {key}={value}" for key, value in named if value is not None)
    raise Unsupported(f"no activation of ours equals {name}{options}")


def _candidate(name: str, limit: float | None, alpha: float | None, beta: float | None) -> Activation | None:
    """Return the only activation of ours that could match. The caller still has to compare the parameters."""
    if name not in _PARAMETERIZED or limit is None:
        return _FIXED.get(name)
    alpha = 1.0 if alpha is None else alpha
    if not (0 < limit < float("inf") and alpha > 0):
        return None
    if name == "swigluoai_uninterleave" and beta == 1:
        return Activation("swiglu_oai", limit, alpha)
    return Activation("swiglu_clamp_input", limit)
