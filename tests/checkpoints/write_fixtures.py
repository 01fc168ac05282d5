"""Writes the checkpoints in `written/` with Quark and bitsandbytes, which are too heavy to install for every test run.

    pip install amd-quark==0.13 bitsandbytes==0.51.0
    QUARK_DISABLE_COMPILE=1 python -m tests.checkpoints.write_fixtures [NAME ...]

Beside each checkpoint, `sketches.safetensors` has a `sketch` of each matrix as the library itself dequantizes it.
"""

import functools
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.support.checkpoints import sketch

WRITTEN = Path(__file__).parent / "written"
_SIZES = {"hidden_size": 64, "vocab_size": 16, "num_hidden_layers": 1, "num_experts_per_tok": 2, "head_dim": 16}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 96, "num_local_experts": 2}


def dense_model(family, folder):
    """Return a model that was opened from `folder`, so that it is saved under the names of published checkpoints."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES, moe_intermediate_size=96)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    for name, tensor in model.named_parameters():
        if "proj" in name:  # rows differ in magnitude, so that using a neighbour's scale is caught
            tensor.normal_(std=0.1).mul_(torch.rand(*tensor.shape[:-1], 1) + 0.2)
    model.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def quark(scheme, folder, scratch, family="qwen3_moe", pack_method="reorder", **options):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors, import_model_from_safetensors
    from quark.torch.utils.llm.model_preparation import preprocess_for_quantization

    model = dense_model(family, scratch)
    preprocess_for_quantization(model)
    quantizer = ModelQuantizer(LLMTemplate.get(family).get_config(scheme, **options))
    model = quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader([torch.arange(16)])))
    export_safetensors(model, folder, pack_method=pack_method)
    model = dense_model(family, scratch)
    preprocess_for_quantization(model, reload=True)
    modules = import_model_from_safetensors(model, str(folder)).named_modules()
    return {name: module._get_qweight(module.weight) for name, module in modules if hasattr(module, "_get_qweight")}


def quark_with(weight, inputs, folder, scratch):
    """Write a scheme that Quark has no template for. Each spec is the name of its class, and its keywords."""
    from quark.torch import LLMTemplate
    from quark.torch.quantization.config import config

    specs = [spec and getattr(config, spec[0])(**spec[1]).to_quantization_spec() for spec in (weight, inputs)]
    LLMTemplate.register_scheme(folder.name, config.QLayerConfig(weight=specs[0], input_tensors=specs[1]))
    return quark(folder.name, folder, scratch)


def bitsandbytes(folder, scratch, family="qwen3_moe", **options):
    """transformers 5 leaves fused experts dense. Published checkpoints have a quantized Linear for each matrix."""
    import bitsandbytes as library

    model, config = dense_model(family, scratch), transformers.BitsAndBytesConfig(**options)
    tensors, decoded = safetensors.torch.load_file(scratch / "model.safetensors"), {}
    if family == "gpt_oss":
        tensors = dict(_as_unsloth(tensors))
    for name in [name.removesuffix(".weight") for name in tensors if re.search(r"_projs?(\.\d+)?\.weight", name)]:
        weight = tensors[f"{name}.weight"]
        if config.load_in_8bit:
            linear = library.nn.Linear8bitLt(*weight.shape[::-1], bias=False, has_fp16_weights=False)
        else:
            linear = library.nn.Linear4bit(
                *weight.shape[::-1], bias=False, quant_type=config.bnb_4bit_quant_type,
                compress_statistics=config.bnb_4bit_use_double_quant, quant_storage=config.bnb_4bit_quant_storage,
            )  # fmt: skip
        linear.weight.data = weight.contiguous()
        tensors |= linear.to("cpu").state_dict(prefix=f"{name}.")
        if config.load_in_8bit:
            decoded[name] = library.functional.int8_vectorwise_dequant(linear.weight.data, linear.weight.SCB)
        else:
            decoded[name] = library.functional.dequantize_4bit(linear.weight.data, linear.weight.quant_state)
    model.config.quantization_config = config
    model.config.save_pretrained(folder)
    safetensors.torch.save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    return decoded


def _as_unsloth(tensors):
    """Yield gpt-oss's tensors under the names of Unsloth's modules."""
    for name, tensor in tensors.items():
        if ".experts." not in name:
            yield name.replace("router.", "router.linear."), tensor
            continue
        for index, own in enumerate(tensor):
            module = f"{name.removesuffix('_bias')}s.{index}"
            yield (f"{module}.bias", own) if name.endswith("_bias") else (f"{module}.weight", own.T)


_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
_INTEGERS = {"symmetric": True, "scale_type": "float", "round_method": "half_even", "ch_axis": 0, "is_dynamic": False}
WRITERS = {
    "quark-fp8": functools.partial(quark, "fp8", kv_cache_scheme="fp8"),
    "quark-mxfp4": functools.partial(quark, "mxfp4", layer_config={"*self_attn*": "ptpc_fp8"}),
    "quark-gpt-oss": functools.partial(quark, "mxfp4_fp8", family="gpt_oss"),
    "quark-nvfp4": functools.partial(quark, "nvfp4"),
    "quark-int4": functools.partial(quark, "int4_wo_32", layer_config={"*self_attn*": "uint4_wo_per_channel"}),
    "quark-uint4": functools.partial(
        quark, "uint4_wo_32", pack_method="order", layer_config={"*self_attn*": "int4_wo_per_channel"}
    ),
    "quark-int4-fp8": functools.partial(quark, "int4_fp8"),
    "quark-int8": functools.partial(quark, "int8"),
    "quark-int8-weights": functools.partial(quark_with, ("Int8PerChannelSpec", _INTEGERS), None),
    "quark-int4-int8": functools.partial(
        quark_with,
        ("Int4PerChannelSpec", _INTEGERS),
        ("Int8PerChannelSpec", _INTEGERS | {"ch_axis": 1, "is_dynamic": True}),
    ),
    "bitsandbytes-nf4": functools.partial(bitsandbytes, **_NF4),
    "bitsandbytes-fp4": functools.partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_storage="bfloat16"),
    "bitsandbytes-int8": functools.partial(bitsandbytes, load_in_8bit=True),
    "bitsandbytes-gpt-oss": functools.partial(bitsandbytes, family="gpt_oss", **_NF4),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or WRITERS:
        shutil.rmtree(folder := WRITTEN / name, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            sketches = {module: sketch(weight) for module, weight in WRITERS[name](folder, Path(scratch)).items()}
        safetensors.torch.save_file(sketches, folder / "sketches.safetensors")
        (folder / "generation_config.json").unlink(missing_ok=True)
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text())) + "\n")
