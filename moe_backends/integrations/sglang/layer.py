"""What the plugin does to SGLang's `FusedMoE` layers.

A layer keeps its quantization method, because SGLang's loaders and models look at the method's class. The plugin
wraps three functions on that one object. It decides only once the weights are loaded, since a model may still change
a layer's activation after building it.
"""

import functools
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from torch import nn

from moe_backends.base.patching import Method
from moe_backends.integrations.engine import StoredFormat, Unsupported, Verdict, runner_for_layer
from moe_backends.integrations.sglang import report
from moe_backends.integrations.sglang.experts import BackendExperts
from moe_backends.integrations.sglang.formats import format_of
from moe_backends.integrations.sglang.support import check_deployment, engine_layer
from moe_backends.runtime.runner import Runner


def build_and_watch(build: Method, layer: Any, *arguments: Any, **keywords: Any) -> None:
    build(layer, *arguments, **keywords)
    layer.moe_backends_verdict = layer.moe_backends_experts = None
    method = layer.quant_method
    if "apply" not in vars(method):  # several layers may share one
        for name, replacement in _REPLACEMENTS.items():
            if hasattr(method, name):
                setattr(method, name, functools.partial(replacement, getattr(method, name)))


def initialize_and_log(initialize: Method, *arguments: Any, **keywords: Any) -> nn.Module:
    model = initialize(*arguments, **keywords)
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, FusedMoE)]
    report.log_summary(model, [(name, _choose(layer)[0]) for name, layer in layers])
    return model


def _choose(layer: Any) -> tuple[Verdict, tuple[StoredFormat, Runner] | None]:
    try:
        check_deployment(layer)
        stored = format_of(layer)
        runner = runner_for_layer(engine_layer(layer), stored)
    except Unsupported as reason:
        return Verdict(False, str(reason)), None
    return Verdict.taking(stored, runner), (stored, runner)


def _process(stock: Method, layer: Any) -> None:
    if layer.moe_backends_verdict is None:
        layer.moe_backends_verdict, choice = _choose(layer)
        report.log_if_new(f"layer {layer.layer_id}", layer.moe_backends_verdict)
        layer.moe_backends_experts = choice and BackendExperts(layer, *choice)
    (layer.moe_backends_experts.process_weights if layer.moe_backends_experts else stock)(layer)


def _apply(stock: Method, layer: Any, *arguments: Any, **keywords: Any) -> Any:
    return (layer.moe_backends_experts.apply if layer.moe_backends_experts else stock)(layer, *arguments, **keywords)


def _restore(stock: Method, layer: Any) -> None:
    if not layer.moe_backends_experts:  # ours repack each update as it arrives
        stock(layer)


_REPLACEMENTS: dict[str, Method] = {
    "process_weights_after_loading": _process,
    "apply": _apply,
    "restore_weights_before_loading": _restore,
}
