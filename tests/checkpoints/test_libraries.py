"""Checkpoints that each format's own library writes, against that library's decoder."""

import functools
import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import moe_backends as mb
from tests.support.cases import assert_close
from tests.support.checkpoints import (
    ATTENTION,
    BLOCK,
    EXPERTS,
    MODULES,
    check_layer,
    check_model,
    dense_tensors,
    qwen3_config,
    write,
)
from tests.support.processes import python

BF16_ROUNDING, FP16_ROUNDING = 4e-3, 5e-4  # where the library's decoder rounds its result


def isolated(library, then=None):
    """Run a test in a process of its own, because these libraries patch transformers and torch permanently."""

    def decorate(test):
        @pytest.mark.skipif(importlib.util.find_spec(library) is None, reason=f"needs {library}")
        @functools.wraps(test)
        def run(tmp_path, **arguments):
            call = f"{test.__name__}.__wrapped__(pathlib.Path({str(tmp_path)!r}), **{arguments})"
            code = f"import pathlib, torch; from {__name__} import {test.__name__}; torch.manual_seed(0); {call}"
            python("-c", code, cwd=Path(__file__).parents[2], OMP_NUM_THREADS="1")
            if then:
                then(tmp_path)

        return run

    return decorate


def as_modules(tensors):
    """Return a tree of Linear modules with these names and weights."""
    root = torch.nn.Module()
    for name, weight in tensors.items():
        *path, leaf, _ = name.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        parent.add_module(leaf, torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype))
    root.load_state_dict(tensors)
    return root.requires_grad_(False)


def write_compressed_tensors(folder, preset):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    small_model(folder)
    others = read_all(folder)
    model = as_modules(dense_tensors() | {f"{ATTENTION}.weight": others[f"{ATTENTION}.weight"]})
    others = {name: tensor for name, tensor in others.items() if not name.startswith((BLOCK, ATTENTION))}
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["re:.*gate$"]))
    for name in (*MODULES, ATTENTION):
        module = model.get_submodule(name)
        rows, groups = (*module.weight_scale.shape, 1)[:2]
        blocks = module.weight.unflatten(0, (rows, -1)).unflatten(2, (groups, -1))
        low, high, global_scale = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if hasattr(module, "weight_global_scale"):
            global_scale = module.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
            module.input_global_scale.fill_(100)
        scale, zero = calculate_qparams(low, high, scheme.weights, global_scale)
        module.weight_scale.copy_(scale.view(module.weight_scale.shape))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.copy_(zero.view(module.weight_zero_point.shape))
        if hasattr(module, "input_scale"):
            module.input_scale.fill_(2**-5 if "down" in name else 2**-6)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write(folder, model.state_dict() | others)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: model.get_submodule(name).weight for name in (*MODULES, ATTENTION)}


@pytest.mark.filterwarnings("ignore:nvfp4 leaves")
@pytest.mark.parametrize(
    ("preset", "name"),
    [
        ("W4A16", "w4a16"),
        ("W4A16_ASYM", "w4a16"),
        ("W8A16", "w8a16"),
        ("W4A8", "w4a8"),
        ("W8A8", "w8a8-int8"),
        ("FP8", "w8a8-fp8"),
        ("FP8_DYNAMIC", "w8a8-fp8"),
        ("FP8_BLOCK", "fp8-block"),
        ("MXFP8", "mxfp8"),
        ("MXFP4", "w4a4-mxfp4"),
        ("MXFP4A16", "mxfp4"),
        ("NVFP4", "nvfp4"),
    ],
)
def test_compressed_tensors(tmp_path, preset, name):
    decoded = write_compressed_tensors(tmp_path, preset)
    layer = check_layer(tmp_path, decoded, name, BF16_ROUNDING)
    check_model(tmp_path, decoded, BF16_ROUNDING)
    assert layer.config.quantizations[0].static_activations == (preset == "FP8")
    if preset == "FP8":
        assert layer.read_weights()["down_input_scale"].tolist() == [2**-5] * EXPERTS
    on_disk = sum(tensor.nbytes for key, tensor in read_all(tmp_path).items() if key.startswith(BLOCK))
    assert sum(tensor.nbytes for tensor in layer.state_dict().values()) <= 1.05 * on_disk


@pytest.mark.parametrize("preset", ["W3A16", "W4AFP8"])
def test_a_preset_with_no_format_here_is_refused_by_name(tmp_path, preset):
    write_compressed_tensors(tmp_path, preset)
    with pytest.raises(ValueError, match=r"config\.json.*gate_proj.*no format has weights \('int[34]'"):
        mb.MoELayer.from_pretrained(tmp_path, device="cpu")


def small_model(folder):
    model = transformers.Qwen3MoeForCausalLM(qwen3_config()).bfloat16()
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(64)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model


def read_all(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in safetensors.torch.load_file(file).items()}


def check_auto_rounds_model(tmp_path):
    folder = next((tmp_path / "out").rglob("config.json")).parent
    check_model(folder, safetensors.torch.load_file(tmp_path / "decoded"), FP16_ROUNDING)


@pytest.mark.parametrize(
    ("kind", "bits", "group_size", "symmetric"),
    [("auto_gptq", 4, 128, True), ("auto_gptq", 4, 32, False), ("auto_gptq", 8, -1, True), ("auto_awq", 4, 64, False)],
)
@isolated("auto_round", then=check_auto_rounds_model)
def test_auto_round(tmp_path, kind, bits, group_size, symmetric):
    import auto_round as library
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    small_model(tmp_path / "dense")
    options = {"bits": bits, "group_size": group_size, "sym": symmetric, "iters": 0, "disable_opt_rtn": True}
    library.AutoRound(str(tmp_path / "dense"), **options).quantize_and_save(str(tmp_path / "out"), format=kind)
    folder = next((tmp_path / "out").rglob("config.json")).parent
    tensors, dense, decoded = read_all(folder), read_all(tmp_path / "dense"), {}
    for name in (*MODULES, ATTENTION):
        own = {key: tensors[f"{name}.{key}"] for key in ("qweight", "qzeros", "scales")}
        rows, depth = dense[f"{name}.weight"].shape
        if kind == "auto_awq":
            decoded[name] = dequantize_gemm(*own.values(), bits, group_size).T
        else:
            linear = QuantLinear(bits, group_size, depth, rows, False)
            linear.load_state_dict(own, strict=False)
            decoded[name] = linear(torch.eye(depth)).T
        assert_close(decoded[name], dense[f"{name}.weight"], 0.15)
    check_layer(folder, decoded, f"w{bits}a16", FP16_ROUNDING)
    safetensors.torch.save_file({ATTENTION: decoded[ATTENTION].contiguous()}, tmp_path / "decoded")


@isolated("modelopt")
def test_modelopt(tmp_path):
    import modelopt.torch.quantization as library
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    small_model(tmp_path / "dense")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    library.quantize(model, library.NVFP4_DEFAULT_CFG, lambda model: model(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=(folder := tmp_path / "out"))
    tensors, decoded = read_all(folder), {}
    for name in (*MODULES, ATTENTION):
        pairs, scale, global_scale = (tensors[f"{name}.weight{end}"] for end in ("", "_scale", "_scale_2"))
        packed = NVFP4QTensor(torch.Size([len(pairs), 2 * pairs.shape[1]]), torch.float32, pairs)
        decoded[name] = packed.dequantize(torch.float32, scale=scale, double_scale=global_scale, block_sizes={-1: 16})
    with pytest.warns(UserWarning, match="input_scale is unused"):
        check_layer(folder, decoded, "nvfp4")
    check_model(folder, decoded, 1e-6)

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    with pytest.warns(UserWarning, match="input_scale is unused"):  # older exports have only hf_quant_config.json
        check_layer(folder, decoded, "nvfp4")


@isolated("modelopt")
def test_gpt_oss(tmp_path):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"hidden_size": 96, "intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.GptOssConfig(**sizes, experts_implementation="eager")
    block = transformers.models.gpt_oss.modeling_gpt_oss.GptOssMLP(config).requires_grad_(False)
    tensors = {name: tensor.normal_(std=0.2) for name, tensor in block.state_dict().items()}
    for name in ("experts.gate_up_proj", "experts.down_proj"):
        weight = tensors.pop(name)
        packed, scales = MXFP4QTensor.quantize(weight.mT.contiguous(), 32)
        blocks = tensors[f"{name}_blocks"] = packed._quantized_data.view(4, weight.shape[2], -1, 16)
        scales = tensors[f"{name}_scales"] = scales.view(blocks.shape[:3])
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    safetensors.torch.save_file({f"{BLOCK}.{name}": t for name, t in tensors.items()}, tmp_path / "model.safetensors")
    content = config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(content))
    layer, x = mb.MoELayer.from_pretrained(tmp_path, device="cpu", dtype=torch.float32), torch.randn(1, 30, 96)
    assert layer.config.quantization == "mxfp4"
    assert_close(layer(x), block(x)[0])


def test_block_fp8_against_transformers(tmp_path):
    """No library writes this on a CPU, so the tensors are random."""
    pytest.importorskip("accelerate")
    small_model(tmp_path)
    tensors = read_all(tmp_path)
    for name in (*MODULES, ATTENTION):
        shape = tensors[f"{name}.weight"].shape
        tensors[f"{name}.weight"] = (torch.randn(shape) * 50).to(torch.float8_e4m3fn)
        tensors[f"{name}.weight_scale_inv"] = torch.rand(shape[0] // 128, shape[1] // 128) / 500
    write(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"})
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    check_model(tmp_path, {ATTENTION: model.get_submodule(ATTENTION).weight}, BF16_ROUNDING)
    experts = model.get_submodule(BLOCK).experts
    parts = [part for e in range(EXPERTS) for part in (*experts.gate_up_proj[e].chunk(2), experts.down_proj[e])]
    check_layer(tmp_path, dict(zip(MODULES, parts, strict=True)), "fp8-block", BF16_ROUNDING)


@pytest.mark.parametrize("name", ["w8a8-int8", "w4a8", "mxfp8"])
@isolated("msmodelslim")
def test_msmodelslim(tmp_path, name):
    """msModelSlim writes the files but has no decoder, so the test compares with the values given to its saver."""
    from msmodelslim.core.quant_service.modelslim_v1.save import ascendv1 as library

    tensors, decoded = dense_tensors(), {}
    saver = library.AscendV1Saver(torch.nn.Module(), library.AscendV1Config(save_directory=str(tmp_path)), None)
    saver.write_tensor(f"{BLOCK}.gate.weight", "FLOAT", tensors[f"{BLOCK}.gate.weight"])
    for module in MODULES:
        rows, depth = shape = tensors[f"{module}.weight"].shape
        if name == "mxfp8":
            values, scale = torch.randint(-8, 8, shape).float(), torch.randint(-9, -5, (rows, depth // 32, 1))
            decoded[module], save = (
                values * 2.0 ** scale[..., 0].repeat_interleave(32, 1),
                saver.on_w8a8_mx_dynamic_per_block,
            )
        else:
            high = 8 if name == "w4a8" else 128
            values, scale = torch.randint(-high, high, shape), torch.rand(rows) / high / 8
            decoded[module] = values * scale[:, None]
            save = saver.on_w4a8_dynamic if name == "w4a8" else saver.on_w8a8_dynamic_per_channel
        save(module, SimpleNamespace(weight=values, weight_scale=scale, bias=None, w_axes=-1))
    saver.json_writer.close()
    saver.safetensors_writer.close()
    qwen3_config().save_pretrained(tmp_path)
    check_layer(tmp_path, decoded, name)
