"""The stand-in for the `torch_npu` module. A call passes the vendor's schema and meta function, and then the model."""

import contextvars
import functools
import inspect
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.npu import activation, combining, exchange, formats, matmul, quantizing, routing, wheel
from tests.support.npu.rules import DTYPE_CODES, SOC_VERSIONS, Forbidden, covered, format_of, require

_ALL, _SINCE_A2 = tuple(SOC_VERSIONS), ("A2", "A3", "A5")
# Each model takes the chip, then the arguments that it covers, under the schema's names.
_OPERATORS = {
    "npu_moe_gating_top_k": (routing.gating_top_k, _SINCE_A2),
    "npu_moe_init_routing_v2": (routing.init_routing, _ALL),
    "npu_grouped_matmul": (matmul.grouped_matmul, _ALL),
    "npu_swiglu": (activation.swiglu, _ALL),
    "npu_dequant_swiglu_quant": (activation.dequant_swiglu_quant, _SINCE_A2),
    "npu_grouped_matmul_swiglu_quant_v2": (activation.grouped_matmul_swiglu_quant, _SINCE_A2),
    "npu_dynamic_quant": (quantizing.dynamic_quant, _SINCE_A2),
    "npu_dynamic_mx_quant": (quantizing.dynamic_mx_quant, ("A5",)),
    "npu_convert_weight_to_int4pack": (quantizing.convert_weight_to_int4pack, _SINCE_A2),
    "npu_moe_token_unpermute": (combining.token_unpermute, _ALL),
    "npu_moe_finalize_routing": (combining.finalize_routing, _ALL),
    "npu_moe_distribute_dispatch_v2": (exchange.dispatch, _SINCE_A2),
    "npu_moe_distribute_combine_v2": (exchange.combine, _SINCE_A2),
}
# The outputs on which a meta function, which knows nothing of the chip, contradicts the operator's page.
_META_DIFFERS = {("npu_moe_init_routing_v2", "310P"): (2, 3)}
_NAMES = {"310P": "Ascend310P3", "A2": "Ascend910B3", "A3": "Ascend910_9392", "A5": "Ascend950DT_9572"}
_chip = contextvars.ContextVar("chip")


def modelled(chip):
    """Return a stand-in for `import torch_npu` on a chip of this family: "310P", "A2", "A3" or "A5"."""
    _library()
    soc_version, calls = SOC_VERSIONS[chip], []
    config, utils = SimpleNamespace(allow_internal_format=False), SimpleNamespace(get_cann_version=lambda: wheel.CANN)
    return SimpleNamespace(
        **DTYPE_CODES,
        **{name: functools.partial(_call, name, chip, calls) for name in _OPERATORS},
        __version__=wheel.VERSION,
        npu=SimpleNamespace(
            get_soc_version=lambda: soc_version, get_device_name=lambda: _NAMES[chip], config=config, utils=utils
        ),
        npu_format_cast=functools.partial(formats.format_cast, config),
        get_npu_format=format_of,
        communicator=exchange.communicator,
        calls=calls,
    )


@functools.cache
def _library():
    """Define torch.ops.npu. The cache keeps the library alive, and with it the definitions."""
    library, schemas = torch.library.Library("npu", "FRAGMENT"), wheel.schemas()
    metas = wheel.meta_functions(lambda: SOC_VERSIONS[_chip.get()])
    for name in _OPERATORS:
        library.define(schemas[name])
        library.impl(name, functools.partial(_kernel, name, metas.get(name)), "CPU")
    return library


def _call(name, chip, calls, /, *arguments, **keywords):
    calls.append(name)
    token = _chip.set(chip)
    try:
        require(chip in _OPERATORS[name][1], "this chip lacks the operator")
        require("self" not in keywords, "the binary does not name its first tensor `self`: pass it by position")
        return getattr(torch.ops.npu, name)(*arguments, **keywords)
    except (Forbidden, NotImplementedError) as error:
        error.args = (f"{name} on {chip}: {error}",)
        raise
    finally:
        _chip.reset(token)


def _kernel(name, meta, /, *arguments, **keywords):
    if meta:
        meta_arguments, meta_keywords = tree_map_only(torch.Tensor, _meta_copy, (arguments, keywords))
        promised = meta(*meta_arguments, **meta_keywords)
    model, chip = _OPERATORS[name][0], _chip.get()
    outputs = model(chip, **_bind(name, model, arguments, keywords))
    if meta:
        for index, pair in enumerate(zip(tree_leaves(outputs), tree_leaves(promised), strict=True)):
            ours, theirs = ((tensor.shape, tensor.dtype) for tensor in pair)
            if index not in _META_DIFFERS.get((name, chip), ()):
                assert ours == theirs, f"output {index} of {name} is {ours}, but {theirs} by the meta function"
    return tree_map_only(torch.Tensor, torch.Tensor.contiguous, outputs)


def _meta_copy(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _bind(name, model, arguments, keywords):
    """Return the model's arguments, filling in the defaults that torch's dispatcher leaves out."""
    known, bound = inspect.signature(model).parameters, {}
    for position, parameter in enumerate(getattr(torch.ops.npu, name).default._schema.arguments):
        default = parameter.default_value
        value = arguments[position] if position < len(arguments) else keywords.get(parameter.name, default)
        key = "x" if parameter.name in ("self", "input") else parameter.name
        if key in known:
            bound[key] = value
        else:
            covered(value is None if default is None else value == default, f"the argument {key}")
    return bound
