"""Checkpoints that each format's own library writes, against that library's decoder."""

import gc
import importlib.util
import json
import warnings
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
    check_reopening,
    check_shards,
    dense_tensors,
    qwen3_config,
    write,
)
from tests.support.processes import python

BF16_ROUNDING, FP16_ROUNDING = 4e-3, 5e-4  # where the library's decoder rounds its result
OUTPUT = ATTENTION.replace("q_proj", "o_proj")


def run_isolated(library, writer, folder):
    """Run `writer(folder)` in a process of its own, because these libraries patch transformers and torch permanently.

    Starting one costs more than all else here, so each library gets one test, which writes all of its cases.
    """
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    call = f"{writer.__name__}(pathlib.Path({str(folder)!r}))"
    code = f"import pathlib, torch; from {__name__} import {writer.__name__}; torch.manual_seed(0); {call}"
    python("-c", code, cwd=Path(__file__).parents[2], OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")


def save_decoded(folder, decoded):
    safetensors.torch.save_file({name: t.contiguous() for name, t in decoded.items()}, folder / "decoded")


def read_decoded(folder):
    return safetensors.torch.load_file(folder / "decoded")


def check_job(folder, name, limit):
    """Check the layer and the model against the library's decoder, then generate, save and reopen."""
    check_layer(folder, read_decoded(folder), name, limit)
    model = check_model(folder, read_decoded(folder), limit)
    check_reopening(model, folder / "saved")
    return model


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
        if hasattr(module, "input_global_scale"):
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


@pytest.mark.parametrize(("preset", "scales"), [("NVFP4", [0.01] * EXPERTS), ("NVFP4A16", [])])
@pytest.mark.parametrize("requantize", [False, True])
def test_nvfp4_runs_with_its_activation_scales_on_request(tmp_path, preset, scales, requantize):
    write_compressed_tensors(tmp_path, preset)
    model = check_w4a4(tmp_path, requantize)
    assert list(model.get_submodule(BLOCK).layer.read_weights().get("down_input_scale", [])) == pytest.approx(scales)


def check_w4a4(folder, requantize=False):
    """Check that `w4a4-nvfp4` keeps the weights that `nvfp4` reads, and that it is saved and sharded."""
    with warnings.catch_warnings(action="ignore"):
        weights = mb.MoELayer.from_pretrained(folder, device="cpu").read_weights()
        model = mb.load_model(folder, "cpu", quantization="w4a4-nvfp4", requantize=requantize)
    layer = model.get_submodule(BLOCK).layer
    assert layer.config.quantizations[0].name == "w4a4-nvfp4"
    assert all(torch.equal(layer.read_weights()[name], weights[name]) for name in ("gate_up", "down"))
    check_shards(folder, layer, quantization="w4a4-nvfp4")
    check_reopening(model, folder / "w4a4")
    return model


def test_nvfp4_activations_are_rounded_as_in_compressed_tensors():
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    x, module = torch.randn(1, 50, 128), torch.nn.Linear(128, 1)
    module.input_global_scale, module.quantization_status = torch.tensor([256.0]), None
    want = forward_quantize(module, x, "input", preset_name_to_scheme("NVFP4", ["Linear"]).input_activations)[0]
    got = mb.reference.fake_quantize_inputs(mb.Quantization("w4a4-nvfp4").format.inputs, x[0], torch.tensor(1 / 256))
    assert torch.equal(got, want)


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


_MIXED_BITS = {"self_attn.q_proj": {"bits": 2}, "self_attn.k_proj": {"bits": 8}}
_CALIBRATION = {"dataset": [torch.arange(64)[None]], "nsamples": 1, "seqlen": 64, "batch_size": 1}
AUTO_ROUND = {  # the export format, the options, and the format that it loads as
    "gptq": ("auto_gptq", {"group_size": 128}, "w4a16"),
    "gptq-zeros": ("auto_gptq", {"group_size": 32, "sym": False}, "w4a16"),
    "gptq-8": ("auto_gptq", {"bits": 8, "group_size": -1}, "w8a16"),
    "awq": ("auto_awq", {"group_size": 64, "sym": False}, "w4a16"),
    "own-mixed": ("auto_round", {"layer_config": _MIXED_BITS}, "w4a16"),
    "own-3": ("auto_round", {"bits": 3}, "w4a16"),
    "own-2-zeros": ("auto_round", {"bits": 2, "group_size": 32, "sym": False}, "w4a16"),
    "own-zeros": ("auto_round", {"sym": False}, "w4a16"),
    "own-mxfp4": ("auto_round", {"scheme": "MXFP4"}, "w4a4-mxfp4"),
    "own-mxfp8": ("auto_round", {"scheme": "MXFP8"}, "mxfp8"),
    "own-nvfp4": ("auto_round", {"scheme": "NVFP4", **_CALIBRATION}, "nvfp4"),
    "own-fp8": ("auto_round", {"scheme": "FP8_STATIC", **_CALIBRATION}, "w8a8-fp8"),
    "own-fp8-block": ("auto_round", {"scheme": "FP8_BLOCK"}, "fp8-block"),
    "own-fp8-weights": ("auto_round", {"scheme": "FPW8A16"}, None),
}


def write_auto_round(root):
    import auto_round as library

    small_model(root / "dense")
    dense = read_all(root / "dense")
    gc.freeze()  # auto-round collects garbage at every step, which would scan all that was imported
    for case, (kind, options, _) in AUTO_ROUND.items():
        quantizer = library.AutoRound(
            str(root / "dense"), **options, iters=0, disable_opt_rtn=True, disable_model_free=True
        )
        quantizer.quantize_and_save(str(root / "out" / case), format=kind)
        folder = next((root / "out" / case).rglob("config.json")).parent.rename(root / case)
        tensors, settings = read_all(folder), json.loads((folder / "config.json").read_text())["quantization_config"]
        decoded = {}
        for name in (*MODULES, ATTENTION):
            own = {key.removeprefix(f"{name}."): t for key, t in tensors.items() if key.startswith(f"{name}.")}
            bits = 2 if case == "own-mixed" and name == ATTENTION else settings["bits"]
            decoded[name] = auto_rounds_weight(own, settings | {"bits": bits}, *dense[f"{name}.weight"].shape).float()
            assert_close(decoded[name], dense[f"{name}.weight"], {2: 0.6, 3: 0.3}.get(bits, 0.15))
        save_decoded(folder, decoded)


def auto_rounds_weight(own, settings, rows, depth):
    from auto_round.experimental import qmodules
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round.schemes import preset_name_to_scheme
    from auto_round.utils.weight_handler import _dequant_fp8_linear_weight
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    packing, bits, size = (
        settings.get("packing_format", settings["quant_method"]),
        settings["bits"],
        settings["group_size"],
    )
    if settings["data_type"] == "fp":
        scale = own["weight_scale_inv"] if "weight_scale_inv" in own else own["weight_scale"][:, None]
        return _dequant_fp8_linear_weight(own["weight"], scale, settings.get("weight_block_size"))
    if settings["data_type"] != "int":
        scheme = "NVFP4" if size == 16 else f"MXFP{bits}"
        linear = getattr(qmodules, f"{scheme}QuantLinear")(
            depth, rows, preset_name_to_scheme(scheme), dtype=torch.float32
        )
        linear.load_state_dict(own)
        return linear.dequant_weight_online()
    if "awq" in packing:
        return dequantize_gemm(own["qweight"], own["qzeros"], own["scales"], bits, size).T
    has_offset = "gptq" in packing and "gptqmodel" not in packing
    linear = (qlinear_torch_zp if has_offset else qlinear_torch).QuantLinear(bits, size, depth, rows, False)
    linear.load_state_dict(own, strict=False)
    return linear(torch.eye(depth)).T


@pytest.mark.filterwarnings("ignore:no format holds|nvfp4 leaves")
def test_auto_round(tmp_path, subtests):
    run_isolated("auto_round", write_auto_round, tmp_path)
    for case, (_, _, name) in AUTO_ROUND.items():
        with subtests.test(case):
            check_job(tmp_path / case, name, FP16_ROUNDING if name in ("w4a16", "w8a16") else BF16_ROUNDING)


MODELOPT = {  # each `quant_algo`'s preset, and the format that it loads as
    "MXFP8": ("MXFP8_DEFAULT_CFG", "mxfp8"),
    "W4A16_NVFP4": ("W4A16_NVFP4_CFG", "nvfp4"),
    "FP8": ("FP8_DEFAULT_CFG", "w8a8-fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": ("FP8_PER_CHANNEL_PER_TOKEN_CFG", "w8a8-fp8"),
    "FP8_PB_WO": ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "fp8-block"),
}


def write_modelopt(root):
    import modelopt.torch.quantization as library
    from modelopt.torch.export import export_hf_checkpoint

    def only(pattern, preset):
        """Return the preset's rules for the quantizers of these modules."""
        rules = {rule["quantizer_name"]: rule for rule in preset["quant_cfg"]}
        kinds = ("*weight_quantizer", "*input_quantizer")
        return [rules[kind] | {"quantizer_name": pattern + kind} for kind in kinds]

    nvfp4, fp8, mxfp8 = library.NVFP4_DEFAULT_CFG, library.FP8_DEFAULT_CFG, library.MXFP8_DEFAULT_CFG
    mixed = nvfp4 | {"quant_cfg": [*nvfp4["quant_cfg"], *only("*self_attn", fp8), *only("*o_proj", mxfp8)]}
    small_model(root / "dense")
    others = {algorithm: getattr(library, preset) for algorithm, (preset, _) in MODELOPT.items()}
    for case, preset in {"nvfp4": nvfp4, "mixed": mixed, **others}.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(root / "dense")
        library.quantize(model, preset, lambda model: model(torch.arange(64)[None]))
        export_hf_checkpoint(model, export_dir=root / case)
        tensors = read_all(root / case)
        save_decoded(root / case, {name: modelopts_weight(tensors, name) for name in (*MODULES, ATTENTION, OUTPUT)})
    write_gpt_oss(root / "gpt-oss")


def modelopts_weight(tensors, name):
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    values, scale, global_scale = (tensors.get(f"{name}.weight{end}") for end in ("", "_scale", "_scale_2"))
    if global_scale is None:
        kind = MXFP8QTensor if scale.dtype == torch.uint8 else FP8QTensor
        if scale.dim() == 1:  # the export flattens the scales of the rows
            scale = scale[:, None]
        blocks = {"block_sizes": {-2: 128, -1: 128}} if scale.dim() == 4 else {}
        scale = scale[:, 0, :, 0] if blocks else scale
        return kind(values.shape, torch.float32, values).dequantize(torch.float32, scale=scale, **blocks)
    packed = NVFP4QTensor(torch.Size([len(values), 2 * values.shape[1]]), torch.float32, values)
    return packed.dequantize(torch.float32, scale=scale, double_scale=global_scale, block_sizes={-1: 16})


def write_gpt_oss(folder):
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
    folder.mkdir()
    safetensors.torch.save_file({f"{BLOCK}.{name}": t for name, t in tensors.items()}, folder / "model.safetensors")
    content = config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(content))
    x = torch.randn(1, 30, 96)
    save_decoded(folder, {"x": x, "y": block(x)[0]})


def test_modelopt(tmp_path, subtests):
    run_isolated("modelopt", write_modelopt, tmp_path)
    for case in ("nvfp4", "mixed"):
        with subtests.test(case):
            folder, config = tmp_path / case, json.loads((tmp_path / case / "config.json").read_text())
            assert config["quantization_config"]["quant_algo"] == {"mixed": "MIXED_PRECISION"}.get(case, "NVFP4")
            with pytest.warns(UserWarning, match="input_scale is unused"):
                model = check_job(folder, "nvfp4", 1e-6)
            assert_close(model.get_submodule(OUTPUT).weight, read_decoded(folder)[OUTPUT], 1e-6)
            (folder / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
            with pytest.warns(UserWarning, match="input_scale is unused"):  # older exports have only their own file
                check_layer(folder, read_decoded(folder), "nvfp4")
    with subtests.test("w4a4-nvfp4"):
        scales = check_w4a4(tmp_path / "nvfp4").get_submodule(BLOCK).layer.read_weights()["down_input_scale"]
        stored = read_all(tmp_path / "nvfp4")
        assert scales.tolist() == [stored[f"{BLOCK}.experts.{e}.down_proj.input_scale"] for e in range(EXPERTS)]
    for algorithm, (_, name) in MODELOPT.items():
        with subtests.test(algorithm):
            config = json.loads((tmp_path / algorithm / "config.json").read_text())
            assert config["quantization_config"]["quant_algo"] == algorithm
            check_job(tmp_path / algorithm, name, 1e-6)
    with subtests.test("gpt-oss"):
        layer = mb.MoELayer.from_pretrained(tmp_path / "gpt-oss", device="cpu", dtype=torch.float32)
        assert layer.config.quantization == "mxfp4"
        stock = read_decoded(tmp_path / "gpt-oss")
        assert_close(layer(stock["x"]), stock["y"])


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


MODELSLIM = ("w8a8-int8", "w4a8", "mxfp8")


def test_msmodelslim(tmp_path, subtests):
    run_isolated("msmodelslim", write_msmodelslim, tmp_path)
    for name in MODELSLIM:
        with subtests.test(name):
            check_layer(tmp_path / name, read_decoded(tmp_path / name), name)


def write_msmodelslim(root):
    for name in MODELSLIM:
        (root / name).mkdir()
        write_one_modelslim(root / name, name)


def write_one_modelslim(folder, name):
    """msModelSlim writes the files but has no decoder, so the test compares with the values given to its saver."""
    from msmodelslim.core.quant_service.modelslim_v1.save import ascendv1 as library

    tensors, decoded = dense_tensors(), {}
    saver = library.AscendV1Saver(torch.nn.Module(), library.AscendV1Config(save_directory=str(folder)), None)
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
    qwen3_config().save_pretrained(folder)
    save_decoded(folder, decoded)
