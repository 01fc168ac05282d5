"""vLLM's MoE layer on a checkpoint that this package wrote."""

import torch

import moe_backends as mb
from tests.integrations.vllm.checkpoints import quant_config
from tests.integrations.vllm.engine import Layer
from tests.support.engines import Checkpoint, inputs
from tests.support.saved import aligned_model, settings_in, tensors_in


def assert_saved_layer_matches(quantization, folder, device):
    """Save a small Qwen3-MoE, and compare vLLM's output for its layer 0 with the reference."""
    model = aligned_model("qwen3_moe", moe_intermediate_size=256)
    mb.accelerate(model, quantization)
    model.save_pretrained(folder)
    ours, prefix = model.model.layers[0].mlp.layer, "model.layers.0.mlp.experts."
    tensors = {name.removeprefix(prefix): t for name, t in tensors_in(folder).items() if name.startswith(prefix)}
    with device:
        theirs = Layer(ours.config, Checkpoint(quant_config(settings_in(folder)), tensors, {}), renormalize=True)
    x, logits = inputs(ours.config)
    got = theirs(x.to(device, copy=True), logits.to(device)).cpu()
    want = mb.reference.forward(ours.config, ours.read_weights(), x, router_logits=logits)
    assert got.dtype == torch.bfloat16
    assert mb.reference.relative_error(got, want) < 2 * mb.reference.tolerance(ours.config)
