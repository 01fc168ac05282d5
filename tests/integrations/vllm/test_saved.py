"""vLLM's own models load the checkpoints that this package writes, with the plugin off.

vLLM has no quantized kernels for most CPUs, so its choice of one is skipped and the loaded parameters are compared.
test_gpu.py runs them.
"""

import re
from unittest import mock

import pytest
import torch
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

import moe_backends as mb
from moe_backends.quantization.repack import unpack_words
from tests.integrations.vllm.saved import assert_saved_layer_matches
from tests.support.saved import aligned_model, tensors_in

pytestmark = [
    pytest.mark.usefixtures("one_rank", "stock_vllm"),
    pytest.mark.filterwarnings("ignore:transformers has no rule"),
]
_METHODS = "vllm.model_executor.layers.quantization"
_WNA16 = f"{_METHODS}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_wna16"


def load_in_vllm(folder):
    """Return vLLM's model, having checked that the checkpoint filled each of its weights."""
    with (
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function()),
        mock.patch(f"{_WNA16}.select_wna16_moe_backend", return_value=(WNA16MoEBackend.TRITON, None)),
        mock.patch(f"{_METHODS}.compressed_tensors.schemes.compressed_tensors_wNa16.choose_mp_linear_kernel") as choose,
        mock.patch(f"{_METHODS}.fp8.init_fp8_linear_kernel"),
    ):
        choose.return_value.__name__ = "none"
        engine = VllmConfig(model_config=ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True))
        with set_current_vllm_config(engine), set_default_torch_dtype(torch.bfloat16):
            model = initialize_model(engine)
    loaded = model.load_weights(tensors_in(folder).items())
    unloaded = {name for name, _ in model.named_parameters()} - set(loaded)
    assert not [name for name in unloaded if not re.search(r"attn\.(q|k|v|prob)_(scale|zero_point)$", name)]
    return model


def dequantized(module, name):
    """Return the float32 values of the weight `name` in one of vLLM's modules."""
    tensors = dict(module.named_parameters(recurse=False))
    if (scale := tensors.get(f"{name}_scale_inv")) is not None:
        return tensors[name].float() * scale.repeat_interleave(128, -1).repeat_interleave(128, -2)
    if (words := tensors.get(f"{name}_packed")) is None:
        return tensors[name].float()
    scale = tensors[f"{name}_scale"].float().repeat_interleave(128, -1)
    bits = 32 * words.shape[-1] // scale.shape[-1]
    return (unpack_words(words.data.flatten(0, -2), bits).view(scale.shape).float() - 2 ** (bits - 1)) * scale


def assert_same_experts(theirs, ours):
    layers = [module for module in ours.modules() if isinstance(module, mb.MoELayer)]
    routed = [module for name, module in theirs.named_modules() if name.endswith("routed_experts")]
    for layer, experts in zip(layers, routed, strict=True):
        want = layer.read_weights()
        got = {"gate_up": dequantized(experts, "w13_weight"), "down": dequantized(experts, "w2_weight")}
        if "shared_down" in want:  # which only DeepSeek's last layer has
            shared = theirs.model.layers[-1].mlp.shared_experts
            got |= {f"shared_{name}": dequantized(getattr(shared, f"{name}_proj"), "weight") for name in got}
        assert all(torch.equal(tensor, want[name].float()) for name, tensor in got.items())


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        *(
            (family, name)
            for family in ("granitemoe", "qwen3_moe", "mixtral", "deepseek_v3")
            for name in ("w4a16", "fp8-block")
        ),
        ("qwen3_moe", {0: "w4a16", 1: "w8a16"}),
        ("mixtral", {1: "w4a16"}),
        ("granitemoe", {1: "fp8-block"}),
    ],
    ids=str,
)
def test_vllms_model_holds_the_same_weights(family, quantization, tmp_path):
    model = aligned_model(family, **{"topk_method": "noaux_tc"} if family == "deepseek_v3" else {"head_dim": 128})
    mb.accelerate(model, quantization)
    model.save_pretrained(tmp_path)
    assert_same_experts(load_in_vllm(tmp_path), model)


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize("name", ["w4a16", "fp8-block"])
def test_the_plugin_runs_them_too(name, tmp_path):
    assert_saved_layer_matches(name, tmp_path, torch.device("cpu"))
