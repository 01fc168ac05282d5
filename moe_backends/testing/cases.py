"""The conformance cases for a backend, chosen by the features that it declares."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from moe_backends.config import ACTIVATIONS, DTYPES, GROUP_SCORES, SCORINGS, Activation, MoEConfig, RouterConfig
from moe_backends.quantization.formats import FORMATS, Quantization
from moe_backends.specs import experts_specs, router_spec
from moe_backends.testing import checks, gradients
from moe_backends.testing.adapters import mixed_adapters
from moe_backends.testing.subject import Subject

Check = Callable[[Subject, MoEConfig], None]

_DTYPES = {f"dtype={str(dtype).removeprefix('torch.')}": dtype for dtype in DTYPES}
_ROUTERS: Mapping[str, Mapping[str, Any]] = {
    **{f"scoring={name}": {"scoring": name} for name in SCORINGS},
    **{f"group_score={name}": {"num_groups": 4, "top_groups": 2, "group_score": name} for name in GROUP_SCORES},
    **{flag: {flag: True} for flag in ("renormalize", "selection_bias", "score_after_top_k", "force_balanced")},
    "scale": {"scale": 2.5},
}
_SIZES: Mapping[str, Mapping[str, Any]] = {
    "odd widths": {"hidden_size": 37, "intermediate_size": 131},
    "widths that end in a partial block": {"hidden_size": 160, "intermediate_size": 192},
    "one expert": {"num_logical_experts": 1, "top_k": 1},
}
_MORE_SIZES: Mapping[str, Mapping[str, Any]] = {
    "384 experts": {"hidden_size": 64, "intermediate_size": 64, "num_logical_experts": 384, "top_k": 3},
    "every expert for every token": {"top_k": 5},
    "ten routes": {"hidden_size": 64, "intermediate_size": 64, "num_logical_experts": 12, "top_k": 10},
    "a shared expert": {"shared_intermediate_size": 256},
    "zero experts": {"num_zero_experts": 2},
}
_CHECKS_FOR_EVERY_FORMAT = (
    checks.output, checks.many_tokens, checks.model_size, checks.odd_routes, checks.bad_rows,
    checks.arguments, checks.reload, checks.rebalance, checks.expert_range, checks.graph_replay,
)  # fmt: skip
_OPTIONS_FOR_EVERY_FORMAT: Mapping[str, Mapping[str, Any]] = {
    "a bias, and the weight on the input": {"expert_bias": True, "router": RouterConfig(weight_on_input=True)},
    "a clamp": {"activation": Activation("swiglu_clamp_input", 0.5)},
    "no gate": {"activation": "relu2"},
    "shared and zero experts": {"shared_intermediate_size": 128, "shared_expert_gate": True, "num_zero_experts": 1},
}


@dataclass(frozen=True)
class Case:
    """One check with one config. `feature` is its row in the support matrix."""

    feature: str
    title: str
    check: Check
    config: MoEConfig

    @property
    def name(self) -> str:
        return f"{self.feature}: {self.title}"

    def run(self, subject: Subject) -> None:
        with torch.no_grad():
            self.check(subject, self.config)


def cases_for(features: frozenset[str]) -> list[Case]:
    """Return every case that needs only these features. Most use the first dtype and activation among them."""
    dtype = next((dtype for feature, dtype in _DTYPES.items() if feature in features), DTYPES[0])
    activation = next((_activation(name) for name in ACTIVATIONS if f"activation={name}" in features), "silu")
    base = MoEConfig(256, 128, 5, 2, dtype=dtype, activation=activation)
    return [
        case
        for case in (*_expert_cases(base), *_format_cases(base), *_router_cases(base, features), *_gradient_cases(base))
        if (case.feature == "dense" or case.feature in features)
        and all(spec.features <= features for spec in experts_specs(case.config))
    ]


def matching(cases: Sequence[Case], pattern: str) -> list[Case]:
    """Return the case named `pattern`, or else those whose names contain it. `*` stands for any text."""
    expression = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.IGNORECASE)
    return [case for case in cases if case.name == pattern] or [case for case in cases if expression.search(case.name)]


def _expert_cases(base: MoEConfig) -> Iterator[Case]:
    varied = functools.partial(dataclasses.replace, base)
    for feature, dtype in _DTYPES.items():
        yield Case(feature, "token counts", checks.token_counts, varied(dtype=dtype))
        yield Case(feature, "float32 sum", checks.float32_sum, varied(dtype=dtype))
    for name in ACTIVATIONS:
        yield Case(f"activation={name}", "output", checks.output, varied(activation=_activation(name)))
    for title, sizes in _MORE_SIZES.items():
        yield Case("dense", title, checks.output, varied(**sizes))
    for check in (checks.output, checks.odd_routes, checks.rebalance):
        yield Case("bias", _title(check), check, varied(expert_bias=True))
    yield Case("weight_on_input", "output", checks.output, varied(router=RouterConfig(weight_on_input=True)))
    for title, options in {**_OPTIONS_FOR_EVERY_FORMAT, "odd widths": _SIZES["odd widths"]}.items():
        yield Case("lora", title, mixed_adapters, varied(**options))
    yield Case("borrowed", "output", checks.borrowed, base)
    yield Case("interleaved", "output", functools.partial(checks.borrowed, interleaved=True), base)


def _format_cases(base: MoEConfig) -> Iterator[Case]:
    for name in (None, *FORMATS):
        feature, config = f"quantization={name}" if name else "dense", dataclasses.replace(base, quantization=name)
        for check in _CHECKS_FOR_EVERY_FORMAT:
            yield Case(feature, _title(check), check, config)
        for title, sizes in _SIZES.items():
            yield Case(feature, title, checks.output, dataclasses.replace(config, **sizes))
        for other, dtype in _DTYPES.items() if name else ():
            if dtype != base.dtype:
                yield Case(feature, other, checks.output, dataclasses.replace(config, dtype=dtype))
        for title, options in _OPTIONS_FOR_EVERY_FORMAT.items():
            yield Case(feature, title, checks.several_tokens, dataclasses.replace(config, **options))
        yield Case("lora", name or "dense", mixed_adapters, config)
        yield from _option_cases(config, name) if name else ()
        yield from _int8_cases(config, name) if name else ()


def _int8_cases(config: MoEConfig, name: str) -> Iterator[Case]:
    feature, inputs = f"quantization={name}", FORMATS[name].inputs
    if FORMATS[name].weights.element == "int8":
        yield Case(feature, "int8 range", checks.int8_range, config)
    if inputs is not None and inputs.element == "int8":
        yield Case(feature, "int8 activations", checks.int8_activations, dataclasses.replace(config, activation="silu"))


def _option_cases(config: MoEConfig, name: str) -> Iterator[Case]:
    """Yield a case for each option of a format. A rebalance catches both a wrong output and an unmoved tensor."""
    options = FORMATS[name].options
    sizes: tuple[int | str, ...] = ("tensor",) if name == "w8a8-fp8" else (32, 256, "channel")
    for size in sizes if "group_size" in options else ():
        varied = dataclasses.replace(config, quantization=Quantization(name, group_size=size))
        yield Case(f"quantization={name}", f"group_size={size}", checks.rebalance, varied)
    for flag in ("zero_points", "static_activations", "group_index"):
        if flag in options:
            switch: dict[str, Any] = {flag: True}
            varied = dataclasses.replace(config, quantization=Quantization(name, **switch))
            yield Case(flag, name, checks.rebalance, varied)
    if "zero_points" in options:
        varied = dataclasses.replace(config, quantization=Quantization(name, zero_points=True, group_size="channel"))
        yield Case("zero_points", f"{name} by channel", checks.rebalance, varied)


def _router_cases(base: MoEConfig, features: frozenset[str]) -> Iterator[Case]:
    """Yield each declared routing rule with each scoring. An undeclared one would only test the portable router."""
    base = dataclasses.replace(base, hidden_size=64, intermediate_size=64, num_logical_experts=12, top_k=3)
    for feature, rule in _ROUTERS.items():
        for scoring in [rule["scoring"]] if "scoring" in rule else SCORINGS:
            config = dataclasses.replace(
                base, router=RouterConfig(**{"scoring": scoring, "renormalize": False, **rule})
            )
            if router_spec(config).features <= features:
                yield Case(feature, f"routing by {scoring}", checks.routing, config)
                yield Case(
                    feature, f"gradients by {scoring}", functools.partial(gradients.gradients, counts=(19,)), config
                )
    together = [name for name in ("renormalize", "selection_bias", "scale", "group_score=top2") if name in features]
    rules = {"renormalize": False} | {key: value for name in together for key, value in _ROUTERS[name].items()}
    for scoring in SCORINGS:
        config = dataclasses.replace(base, router=RouterConfig(scoring, **rules))  # type: ignore[arg-type]
        yield Case(f"scoring={scoring}", "routing with several rules at once", checks.routing, config)
    for name in GROUP_SCORES:
        biased = RouterConfig("sigmoid", renormalize=False, selection_bias=True, **_ROUTERS[f"group_score={name}"])
        if router_spec(config := dataclasses.replace(base, router=biased)).features <= features:
            yield Case(f"group_score={name}", "negative bias", checks.negative_bias, config)


def _gradient_cases(base: MoEConfig) -> Iterator[Case]:
    varied = functools.partial(dataclasses.replace, base)
    once = functools.partial(gradients.gradients, counts=(19,))
    on_input = varied(**_OPTIONS_FOR_EVERY_FORMAT["a bias, and the weight on the input"])
    for feature, dtype in _DTYPES.items():
        yield Case(feature, "gradients", functools.partial(gradients.gradients, counts=(1, 129)), varied(dtype=dtype))
    for name in ACTIVATIONS:
        yield Case(f"activation={name}", "gradients", once, varied(activation=_activation(name)))
    for title, sizes in {
        **_SIZES,
        "shared and zero experts": _OPTIONS_FOR_EVERY_FORMAT["shared and zero experts"],
    }.items():
        yield Case("dense", f"gradients with {title}", once, varied(**sizes))
    for feature, config in {"dense": base, "bias": varied(expert_bias=True), "weight_on_input": on_input}.items():
        yield Case(feature, "gradients of odd routes", gradients.odd_gradients, config)
    yield Case("borrowed", "gradients", gradients.borrowed_gradients, base)
    yield Case("interleaved", "gradients", functools.partial(gradients.borrowed_gradients, interleaved=True), base)
    for name in FORMATS:
        yield Case(f"quantization={name}", "gradients", once, varied(quantization=name, expert_bias=name == "mxfp4"))
    for flag, name in {"zero_points": "w4a16", "group_index": "w4a16", "static_activations": "w8a8-fp8"}.items():
        switch: dict[str, Any] = {flag: True}
        yield Case(flag, "gradients", once, varied(quantization=Quantization(name, **switch)))
    yield Case(
        "weight_on_input", "gradients in fp8-block", once, dataclasses.replace(on_input, quantization="fp8-block")
    )
    yield Case("lora", "gradients with the weight on the input", gradients.adapter_gradients, on_input)
    for format_name in (None, "w4a16", "fp8-block"):
        config = varied(quantization=format_name)
        yield Case("lora", f"gradients over {format_name or 'dense'} experts", gradients.adapter_gradients, config)
        feature = f"quantization={format_name}" if format_name else "dense"
        yield Case(feature, "model size gradients", gradients.model_size_gradients, config)


def _activation(name: str) -> Activation:
    """Return the activation with a limit that unit-scale values reach, so that ignoring the clamp fails."""
    return Activation(
        name, **{key: value for key, value in (("limit", 0.5), ("alpha", 1.3)) if key in ACTIVATIONS[name]}
    )


def _title(check: Check) -> str:
    return check.__name__.replace("_", " ")
