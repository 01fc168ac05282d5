"""Dense checkpoints as transformers saves them, against the model's own block."""

import pytest
import torch
import transformers

import moe_backends as mb
from moe_backends.checkpoints.families import FAMILIES
from tests.support.cases import assert_close
from tests.support.checkpoints import qwen3_config
from tests.support.families import small_config

_TINY = {"vocab_size": 64, "num_hidden_layers": 2, "first_k_dense_replace": 1, "pad_token_id": None}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size_mlp": 16}


def saved(folder, config, **options):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.2)
    model.save_pretrained(folder, **options)
    return model


def block_output(decoder_layer, x):
    blocks = (getattr(decoder_layer, name, None) for name in ("mlp", "block_sparse_moe", "feed_forward"))
    output = next(filter(None, blocks))(x)
    output = (output[0] if isinstance(output, tuple) else output).view(x.shape)
    return output + decoder_layer.shared_mlp(x) if getattr(decoder_layer, "shared_mlp", None) else output


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(
            (name, {})
            for name in [
                "mixtral",
                "olmoe",
                "qwen2_moe",
                "qwen3_moe",
                "deepseek_v3",
                "glm4_moe",
                "minimax_m2",
                "gpt_oss",
            ]
        ),
        ("granitemoe", {"intermediate_size": 16}),  # gate_up is square
        ("granitemoeshared", {"shared_intermediate_size": 40}),
        ("llama4_text", {"intermediate_size": 16}),
        ("llama4_text", {"intermediate_size": 32}),  # down is square
        ("ernie4_5_moe", {"moe_layer_end_index": 1}),
    ],
)
def test_a_layer_matches_the_block_it_was_saved_from(tmp_path, family, options, original):
    assert family.removesuffix("_text") in FAMILIES
    config = small_config(family, **_TINY | options)
    for per_layer in ("layer_types", "no_rope_layers", "moe_layers", "mlp_layer_types"):
        if getattr(config, per_layer, None):
            setattr(config, per_layer, getattr(config, per_layer)[:2])
    model = saved(tmp_path, config, save_original_format=original, max_shard_size="40KB")
    layer, x = mb.MoELayer.from_pretrained(tmp_path, layer=1, device="cpu"), torch.randn(1, 40, 32)
    assert_close(layer(x), block_output(model.model.layers[1], x))


def test_quantizing_while_loading_equals_quantizing_afterwards(tmp_path):
    saved(tmp_path, small_config("qwen2_moe", **_TINY, layer_types=["full_attention"] * 2))
    options = {"device": "cpu", "dtype": torch.float32, "num_redundant_experts": 3}
    layer = mb.MoELayer.from_pretrained(tmp_path, quantization="w4a16", **options)
    other = mb.MoELayer(layer.config, "cpu")
    other.load_weights(**mb.MoELayer.from_pretrained(tmp_path, **options).read_weights())
    assert layer.config.quantizations == (mb.Quantization("w4a16"),) * 2
    torch.testing.assert_close(layer.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("layer", "fact"), [(0, "is dense"), (2, "does not exist")])
def test_a_layer_with_no_experts(tmp_path, layer, fact):
    saved(tmp_path, qwen3_config(32, 16, num_hidden_layers=2, mlp_only_layers=[0]))
    with pytest.raises(ValueError, match=f"layer {layer} {fact}; the layers with experts are: 1$"):
        mb.MoELayer.from_pretrained(tmp_path, layer)
