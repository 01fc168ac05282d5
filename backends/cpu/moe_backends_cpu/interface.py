"""The structures and constants of `source/interface.h`."""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from typing import Any

import torch

_TYPES = "float32", "bfloat16", "float16", "int8", "e4m3", "int4", "e2m1", "e8m0", "int32", "int64"
TYPES = {name: code for code, name in enumerate(_TYPES, 1)}
FLOATS = {getattr(torch, name): TYPES[name] for name in ("float32", "bfloat16", "float16")}
IDS = {getattr(torch, name): TYPES[name] for name in ("int32", "int64")}
ACTIVATIONS = "silu", "gelu", "gelu_tanh", "relu2", "swiglu_clamp_input", "swiglu_clamp_output", "swiglu_oai", "situ"
SCORINGS = "softmax", "sigmoid", "sqrt_softplus"


def _structure(name: str, *groups: tuple[Any, str]) -> Any:
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


Rows = _structure("Rows", (c_void_p, "data"), (c_int64, "type slot_stride part_stride row_stride"))
Matrix = _structure(
    "Matrix",
    (c_int64, "parts width depth"),
    (Rows, "values scales zeros globals group_index input_scale bias"),
    (c_int64, "group_size group_rows input_type input_group_size input_scale_type"),
)
Linear = _structure("Linear", (Matrix, "base lora_a lora_b"), (c_void_p, "owners lora_scales"))
Activation = _structure("Activation", (c_int64, "kind"), (c_double, "limit alpha"))
Experts = _structure(
    "Experts", (c_int64, "slots top_k weight_on_input"), (Activation, "activation"), (Linear, "gate_up down")
)
Router = _structure(
    "Router",
    (c_int64, "columns logical_experts top_k scoring num_groups top_groups"),
    (c_int64, "group_top2 chooses_on_logits score_after_top_k renormalize force_balanced"),
    (c_double, "scale"),
)
# Each `Array` is written as its two fields, because a nested structure takes longer to build.
Call = _structure(
    "Call",
    (c_int64, "tokens x x_type y y_type addend addend_type ids ids_type weights adapters saved"),
    (c_int64, "router logits logits_type selection_bias expert_map load columns"),
)
Resources = _structure("Resources", (c_int64, "parallel_for threads workspace workspace_bytes"))
Job = _structure("Job", (c_int64, "experts"), (Call, "call"), (c_int64, "threads is_cancelled error"))
