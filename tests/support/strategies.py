"""A Hypothesis strategy for valid configs."""

import torch
from hypothesis import strategies as st

import moe_backends as mb
from tests.support.cases import ACTIVATIONS


@st.composite
def configs(draw, max_groups=5, max_per_group=7):
    flag = lambda: draw(st.booleans())  # noqa: E731
    groups = draw(st.integers(2, max_groups)) if flag() else 1
    per_group = draw(st.integers(2 if groups > 1 else 1, max_per_group * (1 if groups > 1 else max_groups)))
    top_groups = draw(st.integers(1, groups))
    router = mb.RouterConfig(
        scoring=draw(st.sampled_from(["softmax", "sigmoid", "sqrt_softplus"])),
        renormalize=flag(),
        scale=draw(st.sampled_from([1.0, 2.5])),
        num_groups=groups,
        top_groups=top_groups,
        selection_bias=flag(),
        group_score=draw(st.sampled_from(["top2", "max"])),
        score_after_top_k=groups == 1 and flag(),
        logit_bias=flag(),
        weight_on_input=flag(),
        force_balanced=flag() and flag() and flag(),
    )
    shared = draw(st.sampled_from([0, 0, 17, 48]))
    return mb.MoEConfig(
        hidden_size=draw(st.sampled_from([19, 32, 72, 136])),
        intermediate_size=draw(st.sampled_from([13, 24, 64, 80])),
        num_logical_experts=groups * per_group,
        top_k=draw(st.integers(1, min(top_groups * per_group, 6))),
        num_redundant_experts=draw(st.sampled_from([0, 0, 3])),
        num_zero_experts=draw(st.sampled_from([0, 0, 2])) if groups == 1 else 0,
        shared_intermediate_size=shared,
        shared_expert_gate=shared > 0 and flag(),
        router=router,
        activation=draw(st.sampled_from(ACTIVATIONS)),
        expert_bias=flag(),
        dtype=draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16])),
    )
