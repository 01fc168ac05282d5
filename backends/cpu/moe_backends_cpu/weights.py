"""Describing weights to the kernels, which read them in place.

The kernels trust their arguments, whereas a caller may replace, move or free a layer's tensors between two calls. So
each call looks at every tensor, and the descriptions are cached by what it sees.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from moe_backends.backend import Weights
from moe_backends.quantization.packing import Layout, Matrix
from moe_backends.specs import ExpertsSpec
from moe_backends_cpu import interface
from moe_backends_cpu.interface import FLOATS, TYPES

_PLAIN = torch.Tensor, torch.nn.Parameter


class View(NamedTuple):
    """All that the kernels depend on in a tensor, other than its values."""

    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class UnreadableError(Exception):
    """A tensor is not in the CPU's memory, in the layout that the kernels read."""


def address_of(tensor: torch.Tensor) -> int:
    """Return where a tensor's values are. A subclass such as a fake or a sharded tensor has none that C could read."""
    if type(tensor) in _PLAIN and tensor.is_cpu and (address := tensor.data_ptr()):
        return address
    raise UnreadableError


def view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return the fields of a `View`. A plain tuple is quicker to build."""
    return address_of(tensor), tensor.dtype, tensor.shape, tensor.stride()


def views_of(weights: Weights) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    """Return each tensor's name and `view_of`, without the time that calling that for each would take."""
    views = [
        (name, (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()))
        for name, tensor in weights.items()
        if type(tensor) in _PLAIN and tensor.is_cpu
    ]
    return tuple(views)


def describe_experts(spec: ExpertsSpec, fields: tuple[tuple[str, tuple[Any, ...]], ...]) -> Any:
    """Return the `interface.Experts` for the result of `views_of`."""
    views = {name: View(*each) for name, each in fields}
    expected = {name: Layout((spec.num_local_experts, *shape), dtype) for name, (shape, dtype) in spec.tensors.items()}
    for name, layout in (expected | (spec.adapter_tensors if spec.adapter_rank else {})).items():
        if name not in views or not views[name].address or Layout(views[name].shape, views[name].dtype) != layout:
            raise UnreadableError
    activation = spec.activation
    return interface.Experts(
        spec.num_local_experts,
        spec.top_k,
        spec.weight_on_input,
        (interface.ACTIVATIONS.index(activation.name), activation.limit or 0, activation.alpha or 0),
        *(_linear(spec, views, name) for name in spec.matrices),
    )


def describe_linear(weight: tuple[Any, ...], bias: tuple[Any, ...] | None) -> Any:
    """Return the `interface.Matrix` of an `nn.Linear`, from the results of `view_of`."""
    views = [View(*each) for each in (weight, bias) if each]
    views = [view._replace(shape=(1, *view.shape), strides=(0, *view.strides)) for view in views]
    if len(views[0].shape) != 3 or (bias and views[1].shape != views[0].shape[:2]):
        raise UnreadableError
    return _dense(Matrix(1, *views[0].shape[1:]), views[0], views[1] if bias else None)


def _linear(spec: ExpertsSpec, views: Mapping[str, View], name: str) -> Any:
    matrix, bias = spec.matrices[name], views[f"{name}_bias"] if spec.bias else None
    if spec.quantization:
        base = _quantized(spec, views, name, bias)
    else:
        base = _dense(matrix, views[name], bias, spec.interleaved)
    if not spec.adapter_rank:
        return interface.Linear(base)
    columns = spec.adapter_columns(name)
    owners, scales = views[f"{name}_lora_owners"], views[f"{name}_lora_scales"]
    if owners.strides != (1,) or scales.strides != (1,):
        raise UnreadableError
    a = _dense(Matrix(1, columns, matrix.depth), views[f"{name}_lora_a"])
    b = _dense(matrix._replace(depth=columns), views[f"{name}_lora_b"], None, spec.interleaved)
    return interface.Linear(base, a, b, owners.address, scales.address)


def _dense(matrix: Matrix, values: View, bias: View | None = None, is_interleaved: bool = False) -> Any:
    described = interface.Matrix(*matrix, _rows(values, matrix.parts, is_interleaved), group_size=matrix.depth)
    if bias is not None:
        described.bias = _rows(bias, matrix.parts, is_interleaved)
    return described


def _quantized(spec: ExpertsSpec, views: Mapping[str, View], name: str, bias: View | None) -> Any:
    quantization, matrix = spec.quantization, spec.matrices[name]
    assert quantization is not None
    if spec.interleaved:  # a strip's scales would not be adjacent
        raise UnreadableError
    weights, inputs = quantization.format.weights, quantization.format.inputs
    described = _dense(matrix, views[name], bias)
    described.values.type = TYPES[weights.element]
    described.group_size, described.group_rows = quantization.group_width(matrix.depth), weights.group_rows
    described.scales = _table(views[f"{name}_scale"], matrix.parts, weights.scale)
    if quantization.zero_points:
        described.zeros = _table(views[f"{name}_zero"], matrix.parts, "int8")
    if weights.scale == "e4m3":
        described.globals = _rows(views[f"{name}_global"], matrix.parts)
    if quantization.group_index:
        described.group_index = _rows(views[f"{name}_group_index"], matrix.parts)
    if quantization.static_activations:
        static = views[f"{name}_input_scale"]
        described.input_scale = (static.address, TYPES["float32"], static.strides[0] * static.dtype.itemsize)
    if inputs is not None:
        described.input_type, described.input_scale_type = TYPES[inputs.element], TYPES.get(inputs.scale, 0)
        described.input_group_size = inputs.group_size if isinstance(inputs.group_size, int) else matrix.depth
    return described


def _rows(view: View, parts: int, is_interleaved: bool = False) -> Any:
    """Describe [slots, parts * rows] or [slots, parts * rows, columns]."""
    if view.strides[2:] not in ((), (1,)) and view.shape[2] > 1:
        raise UnreadableError
    slot, row = (stride * view.dtype.itemsize for stride in view.strides[:2])
    strides = (row, row * parts) if is_interleaved else (row * view.shape[1] // parts, row)
    return interface.Rows(view.address, FLOATS.get(view.dtype, 0), slot, *strides)


def _table(view: View, parts: int, kind: str) -> Any:
    """Describe scales or zero points, of which the kernels read several rows as one array."""
    if view.shape[1] > 1 and view.strides[1] != view.shape[2]:
        raise UnreadableError
    rows = _rows(view, parts)
    rows.type = TYPES.get(kind, rows.type)
    return rows
