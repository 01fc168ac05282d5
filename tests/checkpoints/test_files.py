"""Checkpoint formats that no test dependency can write, and damaged files."""

import json

import pytest
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moe_backends as mb
from moe_backends.checkpoints.names import find_block
from moe_backends.checkpoints.tensors import TensorsInMemory
from tests.support.checkpoints import BLOCK, MODULES, check_layer, check_shards, dense_tensors, write

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELOPT_FP8 = {"quant_method": "modelopt", "quant_algo": "FP8"}
TARGET = f"{BLOCK}.experts.2.up_proj"


def block_fp8(hidden=256, width=384):
    tensors, decoded = dense_tensors(hidden, width), {}
    for name in MODULES:
        rows, depth = tensors[f"{name}.weight"].shape
        values = tensors[f"{name}.weight"] = (torch.randn(rows, depth) * 50).to(torch.float8_e4m3fn)
        scale = tensors[f"{name}.weight_scale_inv"] = torch.rand(-(-rows // 128), -(-depth // 128)) / 500
        decoded[name] = values.float() * scale[torch.arange(rows) // 128][:, torch.arange(depth) // 128]
    return tensors, decoded


def words(codes):
    """Pack each eight 4-bit codes along the last dimension into one int32."""
    return (codes.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def gptq(width, shuffled, zero_offset=1):
    tensors, decoded = dense_tensors(256, width), {}
    for name in MODULES:
        rows, depth = tensors.pop(f"{name}.weight").shape
        groups, index = -(-depth // 128), (torch.randperm(depth) if shuffled else torch.arange(depth)) // 128
        codes, zeros = torch.randint(16, (rows, depth)), torch.randint(16, (groups, rows))
        scales = (torch.rand(groups, rows) / 64).half()
        own = {
            "qweight": words(codes).T,
            "qzeros": words((zeros - zero_offset) % 16),
            "scales": scales,
            "g_idx": index.int(),
        }
        tensors |= {f"{name}.{key}": tensor for key, tensor in own.items()}
        decoded[name] = (codes - zeros[index].T) * scales[index].T.float()
    return tensors, decoded


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
MIXED = MODELOPT_FP8 | {"quant_algo": "MIXED_PRECISION"}


def load(folder, **options):
    return mb.MoELayer.from_pretrained(folder, device="cpu", **options)


def test_widths_that_are_not_a_multiple_of_the_block(tmp_path):
    tensors, decoded = block_fp8(200, 136)
    check_layer(write(tmp_path, tensors, FP8, hidden=200, width=136), decoded, "fp8-block")


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_gptq_with_a_partial_group_and_activation_order(tmp_path, shuffled, version):
    tensors, decoded = gptq(192, shuffled, int(version == "gptq"))
    layer = check_layer(write(tmp_path, tensors, GPTQ | {"checkpoint_format": version}, width=192), decoded, "w4a16")
    assert layer.config.quantization.group_index == shuffled


def test_msmodelslim_with_two_levels_of_scales(tmp_path):
    tensors, decoded = dense_tensors(512, 256), {}
    for name in MODULES:
        rows, depth = tensors[f"{name}.weight"].shape
        values, scale, second = torch.randint(-8, 8, (rows, depth)), torch.rand(rows, 1), torch.rand(rows, depth // 256)
        own = {"weight": values.to(torch.int8), "weight_scale": scale / 64, "weight_scale_second": second}
        tensors |= {f"{name}.{key}": tensor for key, tensor in own.items()}
        decoded[name] = values * scale / 64 * second.repeat_interleave(256, 1)
    write(tmp_path, tensors, base="quant_model_weights", hidden=512, width=256)
    description = dict.fromkeys(tensors, "W4A8_DYNAMIC")
    (tmp_path / "quant_model_description.json").write_text(json.dumps(description))
    check_layer(tmp_path, decoded, "w4a8")


@pytest.mark.parametrize("is_scale_first", [False, True])
def test_w4afp8(tmp_path, is_scale_first):
    """The input scales are under the names w1, w2 and w3, in a file of their own."""
    tensors, decoded = block_fp8()
    tensors |= {name.replace("experts.0", "shared_expert"): t for name, t in tensors.items() if "experts.0" in name}
    shared_down, input_scales = decoded[f"{BLOCK}.experts.0.down_proj"], {}
    for index, name in enumerate(MODULES):
        values = torch.randint(-8, 8, decoded[name].shape, dtype=torch.int8)
        scale = tensors[f"{name}.weight_scale_inv"] = torch.rand(len(values), values.shape[1] // 128) / 64
        tensors[f"{name}.weight"] = values[:, 0::2] & 15 | values[:, 1::2] << 4
        input_scales[f"{BLOCK}.experts.{index // 3}.w{index % 3 + 1}.input_scale"] = torch.ones(1)
        decoded[name] = values * scale.repeat_interleave(128, 1)
    tensors = input_scales | tensors if is_scale_first else tensors | input_scales
    write(tmp_path, tensors, {"quant_method": "w4afp8"}, base="shard", shared_expert_intermediate_size=384)
    index = {"weight_map": dict.fromkeys(tensors, "shard.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.warns(UserWarning, match="w4a16 leaves activations unquantized, so each input_scale is unused"):
        layer = check_layer(tmp_path, decoded, "w4a16")
    assert layer.config.shared_quantization == "fp8-block"
    assert torch.equal(layer.read_weights()["shared_down"], shared_down)


@pytest.mark.parametrize("settings", [{"quant_method": "mxfp8"}, FP8 | {"weight_block_size": [1, 32]}])
def test_mxfp8(tmp_path, settings):
    tensors, decoded = block_fp8()
    for name in MODULES:
        rows, depth = decoded[name].shape
        codes = tensors[f"{name}.weight_scale_inv"] = torch.randint(114, 118, (rows, depth // 32), dtype=torch.uint8)
        decoded[name] = tensors[f"{name}.weight"].float() * 2 ** (codes - 127.0).repeat_interleave(32, 1)
    check_layer(write(tmp_path, tensors, settings), decoded, "mxfp8")


_E4M3 = {"dtype": "fp8_e4m3", "is_dynamic": True, "ch_axis": -1}
_INT8 = {"dtype": "int8", "qscheme": "per_channel", "ch_axis": 0}
_MX = _E4M3 | {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_BLOCKS = _E4M3 | {"qscheme": "per_block", "block_size": [128, 128]}


def quark(weight, inputs):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight, "input_tensors": inputs}}


@pytest.mark.filterwarnings("ignore:no format holds")
@pytest.mark.parametrize(
    ("settings", "block", "name"),
    [
        (quark(_BLOCKS, _E4M3), (128, 128), "fp8-block"),
        (quark(_BLOCKS, None), (128, 128), None),
        (quark(_MX, _MX), (1, 32), "mxfp8"),
        (quark(_INT8, None), (1, None), "w8a16"),
        (MODELOPT_FP8 | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (1, None), "w8a8-fp8"),
        (MODELOPT_FP8 | {"quant_algo": "FP8_BLOCK_SCALES"}, (128, 128), "fp8-block"),
    ],
)
def test_other_configs_for_8_bit_weights(tmp_path, settings, block, name):
    tensors, decoded = dense_tensors(), {}
    for module in MODULES:
        rows, depth = shape = tensors[f"{module}.weight"].shape
        height, width, values = block[0], block[1] or depth, torch.randint(-8, 8, shape)
        scale = tensors[f"{module}.weight_scale"] = 2.0 ** torch.randint(-9, -5, (rows // height, depth // width))
        tensors[f"{module}.weight"] = values.to(torch.int8 if name == "w8a16" else torch.float8_e4m3fn)
        decoded[module] = values * scale.repeat_interleave(height, 0).repeat_interleave(width, 1)
    check_layer(write(tmp_path, tensors, settings), decoded, name)


def test_quark_int4_with_int8_inputs(tmp_path):
    tensors, decoded = dense_tensors(), {}
    for module in MODULES:
        values = torch.randint(-8, 8, tensors[f"{module}.weight"].shape)
        scale = tensors[f"{module}.weight_scale"] = torch.rand(len(values)) / 64
        tensors[f"{module}.weight"], decoded[module] = words(values & 15), values * scale[:, None]
    settings = quark(_INT8 | {"dtype": "int4"}, _INT8) | {"export": {"pack_method": "order"}}
    check_layer(write(tmp_path, tensors, settings), decoded, "w4a8")


def test_auto_round_subtracts_one_from_whole_words(tmp_path):
    tensors, decoded = gptq(384, False, zero_offset=0)
    tensors |= {name: (t.long() - 0x11111111).int() for name, t in tensors.items() if name.endswith("qzeros")}
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("g_idx")}
    settings = AUTO_ROUND | {"bits": 8, "extra_config": {r".*\.experts\..*": {"bits": 4}}}
    check_layer(write(tmp_path, tensors, settings), decoded, "w4a16")


def test_mixed_precision_goes_by_the_longest_name_under_any_prefix(tmp_path):
    tensors, decoded = block_fp8()
    block = "model.language_model.layers.0.block_sparse_moe"
    algorithms = {"model.language_model.layers.0": "NVFP4", f"{block}.experts": "FP8_PB_WO", "mtp.layers.0": "NVFP4"}
    settings = MIXED | {"quantized_layers": {name: {"quant_algo": each} for name, each in algorithms.items()}}
    check_layer(write(tmp_path, tensors, settings), decoded, "fp8-block")
    write(tmp_path, dense_tensors(), MIXED | {"quantized_layers": {"lm_head": {"quant_algo": "FP8"}}})
    assert mb.MoEConfig.from_pretrained(tmp_path).quantization is load(tmp_path).config.quantization is None


@pytest.mark.parametrize(("bits", "size"), [(8, 128), (4, 96), (8, -1)])
def test_integer_matrices_that_differ_stay_packed_in_the_format_that_holds_all(tmp_path, bits, size):
    tensors, decoded = gptq(384, False)
    for name in MODULES[2::3]:
        groups, codes = 384 // size if size > 0 else 1, torch.randint(2**bits, (256, 384))
        scales, pack = (
            (torch.rand(groups, 256) / 512).half(),
            words if bits == 4 else lambda t: t.byte().view(torch.int32),
        )
        zeros = pack(torch.full((groups, 256), 2 ** (bits - 1) - 1))
        own = {"qweight": pack(codes).T, "qzeros": zeros, "scales": scales, "g_idx": torch.arange(384) * groups // 384}
        tensors |= {f"{name}.{key}": tensor for key, tensor in own.items()}
        decoded[name] = (codes - 2 ** (bits - 1)) * scales.T.float().repeat_interleave(384 // groups, 1)
    settings = GPTQ | {"dynamic": {".*down_proj": {"bits": bits, "group_size": size, "sym": True}}}
    layer = load(write(tmp_path, tensors, settings), dtype=torch.float32)
    options = {"group_size": 32 if size == 96 else 128, "zero_points": True, "scale_dtype": torch.float16}
    assert layer.config.quantization == mb.Quantization(f"w{bits}a16", **options)
    weights, matrices = layer.read_weights(), [decoded[name] for name in MODULES]
    assert torch.equal(weights["down"], torch.stack(matrices[2::3]))
    assert torch.equal(weights["gate_up"][:, :384], torch.stack(matrices[0::3]))
    check_shards(tmp_path, layer)


def test_experts_whose_matrices_differ_in_format_are_expanded(tmp_path):
    tensors, decoded = block_fp8()
    tensors[f"{TARGET}.weight"] = decoded[TARGET] = torch.randn(384, 256)
    del tensors[f"{TARGET}.weight_scale_inv"]
    with pytest.warns(UserWarning, match="the routed experts expanded from a mixture of dense and fp8-block"):
        check_shards(tmp_path, layer := load(write(tmp_path, tensors, FP8), dtype=torch.float32))
    matrices = [decoded[name] for name in MODULES]
    assert torch.equal(layer.read_weights()["down"], torch.stack(matrices[2::3]))
    assert torch.equal(layer.read_weights()["gate_up"][:, 384:], torch.stack(matrices[1::3]))
    with pytest.raises(ValueError, match="is already a mixture"):
        load(tmp_path, quantization="fp8-block")


@pytest.mark.parametrize("block", ["mtp.layers.0.mlp", "mtp.0.ffn", "model.layers.1.mlp"])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_block_for_multi_token_prediction_is_found_by_its_name(tmp_path, block, is_quantized):
    own = block_fp8()[0] if is_quantized else dense_tensors()
    want = load(write(tmp_path, own, FP8))
    write(tmp_path, block_fp8()[0] | {name.replace(BLOCK, block): tensor for name, tensor in own.items()}, FP8)
    for name in (block, f"{block}.", block.rpartition(".")[0]):
        layer = load(tmp_path, layer=name)
        assert layer.config == want.config == mb.MoEConfig.from_pretrained(tmp_path, name)
        torch.testing.assert_close(layer.state_dict(), want.state_dict(), rtol=0, atol=0)
    for name in (block[:-1], "0", ""):
        with pytest.raises(ValueError, match=f"{name!r} is not the name of an MoE block; .* such as .*{block}"):
            load(tmp_path, layer=name)
    if block.startswith("model"):
        with pytest.raises(ValueError, match="'model' has 2 MoE blocks"):
            load(tmp_path, layer="model")


def test_a_layer_left_unquantized(tmp_path):
    write(tmp_path, dense_tensors(), FP8 | {"modules_to_not_convert": [BLOCK]})
    assert load(tmp_path).config.quantization is None
    assert load(tmp_path, quantization="mxfp8").config.quantization == "mxfp8"


@pytest.mark.parametrize("is_in_own_file", [False, True])
def test_the_config_of_a_layer_that_a_glob_excludes_is_dense(tmp_path, is_in_own_file):
    globs, nvfp4 = ["model.layers.0*", "model.layers.2*", "*mlp*"], MODELOPT_FP8 | {"quant_algo": "NVFP4"}
    write(tmp_path, {}, None if is_in_own_file else nvfp4 | {"ignore": globs}, num_hidden_layers=2)
    if is_in_own_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": nvfp4 | {"exclude_modules": globs}}))
    formats = [mb.MoEConfig.from_pretrained(tmp_path, layer).quantization for layer in (None, 1, 2)]
    assert formats == ["nvfp4", "nvfp4", None]


def test_quantized_weights_are_never_requantized(tmp_path):
    write(tmp_path, block_fp8()[0], FP8)
    assert load(tmp_path, quantization="fp8-block").config.quantization == "fp8-block"
    with pytest.raises(ValueError, match="is already fp8-block"):
        load(tmp_path, quantization="w4a16")


@pytest.mark.parametrize("is_quantized", [False, True])
def test_loading_makes_no_float_tensor_larger_than_one_expert(tmp_path, is_quantized):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                sizes.append(result.numel())
            return result

    write(tmp_path, *((gptq(384, False)[0], GPTQ) if is_quantized else (dense_tensors(),)))
    with Watch():
        load(tmp_path, quantization="w4a16")
    assert 0 < max(sizes) <= 2 * 384 * 256


def test_a_config_saved_on_windows(tmp_path):
    want = load(write(tmp_path, block_fp8()[0], FP8)).config
    path = tmp_path / "config.json"
    path.write_bytes(json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    assert load(tmp_path).config == want


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{TARGET}.weight_scale_inv": None}, f"{TARGET}.weight_scale_inv is missing"),
        ({f"{TARGET}.weight": None}, f"{TARGET}.weight is missing"),
        ({f"{TARGET}.weight": None, f"{TARGET}.weight_scale_inv": None}, f"{TARGET} is missing"),
        ({f"{BLOCK}.gate.weight": None}, f"{BLOCK}.gate is missing"),
        ({f"{TARGET}.weight_scale_inv": torch.ones(2, 3)}, rf"{TARGET}.weight_scale_inv has shape \[2, 3\].*\[3, 2\]"),
        ({f"{TARGET}.weight_scale_inv": torch.full((3, 2), torch.nan)}, f"{TARGET}.weight_scale_inv .* not finite"),
        ({f"{TARGET}.weight": torch.ones(384, 256, dtype=torch.int8)}, f"{TARGET}.weight has dtype torch.int8"),
        ({f"{TARGET}.pre_quant_scale": torch.ones(256)}, f"{TARGET}.pre_quant_scale is unexpected"),
        ({f"{TARGET}.bias": torch.ones(384)}, f"{TARGET}.bias is unexpected"),
        ({f"{BLOCK}.experts.4.up_proj.weight": torch.ones(1)}, f"{BLOCK}.experts.4.up_proj.weight .* has 4 experts"),
        ({f"{BLOCK}.shared_expert.up_proj.weight": torch.ones(1)}, f"{BLOCK}.shared_expert.* no shared expert"),
        ({f"{BLOCK}.gate.e_score_correction_bias": torch.ones(4)}, f"{BLOCK}.gate.e_score.* no selection bias"),
        ({f"{BLOCK}.gate.tid2eid": torch.ones(1)}, f"{BLOCK}.gate.tid2eid is part of the MoE block"),
        (
            {"model.layers.0.experts.down_proj": torch.ones(1)},
            "model.layers.0.experts.down_proj is not inside an MoE block",
        ),
        ({f"{BLOCK}.norm.weight": torch.ones(1)}, f"{BLOCK}.norm.weight is part of the MoE block"),
    ],
)
def test_an_error_names_the_file_and_the_tensor(tmp_path, change, message):
    tensors = {name: tensor for name, tensor in (block_fp8()[0] | change).items() if tensor is not None}
    with pytest.raises(ValueError, match=f"model.safetensors: {message}"):
        load(write(tmp_path, tensors, FP8))


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"quant_method": "hqq"}, {}, "config.json: quant_method 'hqq'"),
        (None, {}, "gate_proj.* has no quantization config"),
        (GPTQ | {"bits": 5}, {}, "config.json.*gate_proj.*bits must be one of 2, 3, 4, 8"),
        ({"quant_method": "gptq"}, {}, "config.json.*has no key 'bits'"),
        (GPTQ | {"checkpoint_format": "marlin"}, {}, "config.json.*'marlin'"),
        (GPTQ | {"sym": True}, {}, "qzeros holds zero points"),
        (GPTQ | {"group_size": 64}, {}, "qzeros has shape"),
        (GPTQ | {"dynamic": {r"+:.*2\.up_proj": {"bits": 8}}}, {}, f"{TARGET}.qweight has shape"),
        (AUTO_ROUND | {"packing_format": "mlx"}, {}, "config.json.*packing_format.*'mlx'"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, {}, "config.json.*rotation_config asks for rotations"),
        (GPTQ | {"spinquant_config": {"r1": True}}, {}, "config.json.*spinquant_config asks for rotations"),
        (GPTQ, {"spinquant_R2_head": torch.eye(64)}, "model.safetensors: spinquant_R2_head is from rotations"),
        (AUTO_ROUND | {"data_type": "mx_int"}, {}, "config.json.*no format has data_type 'mx_int'"),
        (AUTO_ROUND | {"extra_config": {"up_proj": {"bits": 16}}}, {}, "up_proj.* config.json gives it no format"),
        (MODELOPT_FP8 | {"quant_algo": "W4A8_AWQ"}, {}, "config.json.*quant_algo.*'W4A8_AWQ'"),
        (MIXED | {"quantized_layers": {}}, {}, "gate_proj.* config.json gives it no format"),
        (GPTQ, {f"{TARGET}.g_idx": torch.full((256,), 2)}, f"{TARGET}.g_idx names a group outside 0 to 1"),
    ],
)
def test_an_unsupported_or_wrong_quantization_config(tmp_path, settings, change, message):
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, gptq(384, False)[0] | change, settings))


@pytest.fixture
def sharded(tmp_path):
    """A checkpoint with `TARGET` in a shard of its own, and a function that points the index elsewhere."""
    tensors, folder = block_fp8()[0], tmp_path / "model"
    folder.mkdir()
    own = {name: tensors.pop(name) for name in list(tensors) if name.startswith(TARGET)}
    write(folder, tensors, FP8, base="first")
    for path in (folder, tmp_path):
        safetensors.torch.save_file(own, path / "second.safetensors")

    def point(file):
        shards = dict.fromkeys(tensors, "first.safetensors") | dict.fromkeys(own, file)
        shards["model.layers.1.mlp.gate.weight"] = "never-opened.safetensors"
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        return folder

    return point


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_shard(sharded, kept):
    folder = sharded("second.safetensors")
    layer, x = load(folder), torch.randn(3, 256).bfloat16()
    want = layer(x)
    (folder / "second.safetensors").write_bytes((folder / "second.safetensors").read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"second.safetensors is truncated or damaged, so {TARGET}"):
        load(folder)
    assert torch.equal(layer(x), want)


def test_an_index_that_points_outside_its_folder(sharded, tmp_path):
    for file in ("../second.safetensors", str(tmp_path / "second.safetensors"), r"..\second.safetensors", "C:x"):
        with pytest.raises(ValueError, match=f"index.json: {TARGET}.* outside the checkpoint's folder"):
            load(sharded(file))


def test_an_index_that_points_to_the_wrong_shard(sharded):
    with pytest.raises(FileNotFoundError, match=f"has no third.safetensors, which holds {TARGET}"):
        load(sharded("third.safetensors"))
    with pytest.raises(ValueError, match=f"first.safetensors: {TARGET}.* is missing, though"):
        load(sharded("first.safetensors"))


def test_a_pickle_is_not_read(tmp_path):
    (write(tmp_path, dense_tensors()) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="only safetensors"):
        load(tmp_path)


@pytest.mark.parametrize("settings", [{"quant_method": "fp8", "activation_scheme": "static"}, MODELOPT_FP8])
def test_fp8_with_a_scale_for_each_tensor(tmp_path, settings):
    tensors, decoded = dense_tensors(), {}
    for index, name in enumerate(MODULES):
        values = tensors[f"{name}.weight"] = tensors[f"{name}.weight"].to(torch.float8_e4m3fn)
        tensors |= {f"{name}.weight_scale": torch.tensor(1 + index / 8), f"{name}.input_scale": torch.tensor(0.25)}
        decoded[name] = values.float() * (1 + index / 8)
    tensors[f"{TARGET}.input_scale"] = torch.tensor(0.5)
    with pytest.warns(UserWarning, match="the larger is used"):
        layer = check_layer(write(tmp_path, tensors, settings), decoded, "w8a8-fp8")
    assert layer.read_weights()["gate_up_input_scale"].tolist() == [0.25, 0.25, 0.5, 0.25]


def test_block_fp8_with_fp4_experts(tmp_path):
    tensors, decoded = dense_tensors(), {}
    for name in MODULES:
        rows, depth = tensors[f"{name}.weight"].shape
        scale = tensors[f"{name}.scale"] = 2.0 ** torch.randint(-9, -5, (rows, depth // 32))
        tensors[f"{name}.weight"] = torch.full((rows, depth // 2), 0xF1, dtype=torch.uint8).view(torch.int8)
        decoded[name] = torch.tensor([0.5, -6]).repeat(depth // 2) * scale.repeat_interleave(32, 1)
    check_layer(write(tmp_path, tensors, FP8, expert_dtype="fp4"), decoded, "mxfp4")


def test_block_fp8_with_experts_that_modelopt_made_nvfp4(tmp_path):
    tensors, decoded = dense_tensors(), {}
    for name in MODULES:
        rows, depth = tensors[f"{name}.weight"].shape
        scale = 2.0 ** torch.randint(-3, 1, (rows, depth // 16))
        tensors[f"{name}.weight"] = torch.full((rows, depth // 2), 0xF1, dtype=torch.uint8)
        tensors[f"{name}.weight_scale"] = scale.to(torch.float8_e4m3fn)
        tensors[f"{name}.weight_scale_2"] = torch.tensor(1 / 64)
        decoded[name] = torch.tensor([0.5, -6]).repeat(depth // 2) * scale.repeat_interleave(16, 1) / 64
    check_layer(write(tmp_path, tensors, FP8 | {"moe_quant_algo": "NVFP4"}, expert_dtype="fp4"), decoded, "nvfp4")


def test_the_names_are_scanned_once_for_all_layers():
    class Names(dict):
        scans = 0

        def __iter__(self):
            self.scans += 1
            return super().__iter__()

    files = TensorsInMemory({})
    files.shards = Names.fromkeys(f"model.layers.{layer}.mlp.experts.0.up_proj.weight" for layer in range(9))
    assert [find_block(files, layer).prefix for layer in range(9)] == [f"model.layers.{n}.mlp." for n in range(9)]
    assert files.shards.scans == 1


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_shared_expert_keeps_the_format_that_it_has(tmp_path, is_quantized):
    tensors = block_fp8()[0]
    source = tensors if is_quantized else dense_tensors()
    tensors |= {name.replace("experts.0", "shared_expert"): t for name, t in source.items() if "experts.0" in name}
    layer = load(write(tmp_path, tensors, FP8), shared_intermediate_size=384)
    assert layer.config.shared_quantization == ("same" if is_quantized else None)
    weights = layer.read_weights()
    want = weights["down"][0] if is_quantized else source[f"{BLOCK}.experts.0.down_proj.weight"]
    assert torch.equal(weights["shared_down"], want)


def test_gptqmodel_subtracts_one_from_whole_words(tmp_path):
    tensors, decoded = gptq(384, False, zero_offset=0)
    tensors |= {name: (t.long() - 0x11111111).int() for name, t in tensors.items() if name.endswith("qzeros")}
    check_layer(write(tmp_path, tensors, GPTQ | {"meta": {"quantizer": ["gptqmodel:4.0"]}}), decoded, "w4a16")


def test_a_name_beats_a_pattern_among_config_groups(tmp_path):
    tensors = dense_tensors()
    for name in MODULES:
        weight = tensors.pop(f"{name}.weight")
        tensors[f"{name}.weight_packed"] = words(torch.randint(16, weight.shape))
        tensors[f"{name}.weight_scale"] = torch.ones(len(weight), 1)
    weights = {"type": "int", "num_bits": 4, "strategy": "channel"}
    inputs = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}
    groups = {"a": {"targets": ["re:.*proj"], "weights": weights, "input_activations": inputs}}
    groups["b"] = {"targets": [*MODULES, "Linear"], "weights": weights}
    write(
        tmp_path, tensors, {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    )
    assert load(tmp_path).config.quantization.name == "w4a16"
    with pytest.raises(ValueError, match="depends on their names"):
        mb.MoEConfig.from_pretrained(tmp_path)


def test_other_spellings_of_fp8_scales_and_of_the_selection_bias(tmp_path):
    values = torch.randn(4, 768, 256).to(torch.float8_e4m3fn), torch.randn(4, 256, 384).to(torch.float8_e4m3fn)
    tensors = {"gate.weight": torch.randn(4, 256), "gate.bias": torch.arange(4.0)}
    for name, weight in zip(("experts.gate_up_proj", "experts.down_proj"), values, strict=True):
        tensors |= {name: weight, f"{name}_scale_inv": torch.tensor(0.5), f"{name}_activation_scale": torch.ones(4)}
    write(
        tmp_path,
        {f"{BLOCK}.{n}": t for n, t in tensors.items()},
        {"quant_method": "fp8", "activation_scheme": "static"},
    )
    weights = load(tmp_path, router=mb.RouterConfig(selection_bias=True)).read_weights()
    assert torch.equal(weights["gate_up"], values[0].float() / 2)
    assert weights["selection_bias"].tolist() == [0, 1, 2, 3]
