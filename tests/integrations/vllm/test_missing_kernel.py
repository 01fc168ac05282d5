"""Layers for which vLLM has no kernel. Its kernel selection is made to fail, so these run the same on every CPU."""

import pytest
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.oracle import fp8, int8, int_wna16, mxfp4, mxfp8, unquantized, w4a8_int8
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

from tests.integrations.vllm.checkpoints import checkpoint, quant_config
from tests.integrations.vllm.engine import Layer, assert_matches
from tests.support.engines import FORMATS, FP8, GPTQ, compressed, config_of

pytestmark = pytest.mark.usefixtures("one_rank", "plugin", "no_kernels")


@pytest.fixture
def no_kernels(monkeypatch):
    def raise_as_on_a_gpu(*arguments):  # on a CPU, the FP8 selection returns no kernel without raising
        raise NotImplementedError("No FP8 MoE backend supports the deployment configuration.")

    monkeypatch.setattr(fp8, "_get_priority_backends", raise_as_on_a_gpu)
    monkeypatch.setattr(mxfp8, "_SUPPORTED_BACKENDS", ())
    for oracle in (int8, int_wna16, mxfp4, unquantized, w4a8_int8):
        monkeypatch.setattr(oracle, "_get_priority_backends", lambda *arguments: [])


def assert_taken(name, **options):
    config = config_of(num_logical_experts=3, quantization=FORMATS[name][2])
    stored = checkpoint(config, name)
    layer = Layer(config, stored, **options)
    assert not hasattr(layer.method._stock, "experts_cls")  # vLLM did fail to select a kernel
    assert_matches(layer, config, stored.weights)


def assert_vllm_raises(log, reason, config, error="MoE backend supports the deployment configuration"):
    with pytest.raises(NotImplementedError, match=error):
        Layer(config_of(), quant_config=config)
    (line,) = log
    assert line.startswith("WARNING moe_backends leaves to vLLM")
    assert reason in line


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "compressed-mxfp4"])  # it selects no kernel
def test_every_format_is_taken(name):
    assert_taken(name)


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("dense", FP8 | {"ignored_layers": ["layers.0.experts"]}),
        ("dense", GPTQ | {"dynamic": {r"-:layers\.0\..*": {}}}),
        ("gptq", GPTQ | {"bits": 8, "group_size": 128, "dynamic": {r"+:layers\.0\..*": {"bits": 4, "group_size": 64}}}),
    ],
)
def test_skipped_layers_and_overrides_apply(name, entry):
    assert_taken(name, quant_config=quant_config(entry))


@pytest.mark.parametrize(
    ("entry", "reason"), [(compressed(group_size=16), "size is 16"), (FP8 | {"weight_block_size": [64, 64]}, "64 x 64")]
)
def test_another_format_gets_vllms_own_error(entry, reason, log):
    assert_vllm_raises(log, reason, quant_config(entry))


def with_online_quantization(**arguments):
    config = quant_config(compressed())
    config.online_quantization_config = OnlineQuantizationConfig(QuantizationConfigArgs(**arguments))
    return config


def test_online_quantization_of_the_experts_is_not_ignored(log):
    assert_vllm_raises(log, "online quantization", with_online_quantization(moe="fp8_per_tensor"))


def test_online_quantization_of_other_layers_does_not_matter():
    assert_taken("compressed-int4", quant_config=with_online_quantization(linear="fp8_per_tensor"))


def test_a_method_that_another_package_could_wrap_is_left(log):
    class Wrapping(Fp8Config):
        def get_quant_method(self, layer, prefix):
            return [super().get_quant_method(layer, prefix)]

    assert_vllm_raises(log, f"{__name__} may wrap", Wrapping.from_config(FP8))


def test_an_error_that_is_not_about_kernels_is_not_swallowed(log, monkeypatch):
    def refuse(self, moe):
        raise NotImplementedError("another reason")

    monkeypatch.setattr(UnquantizedFusedMoEMethod, "__init__", refuse)
    assert_vllm_raises(log, "cannot build a method for it: another reason", None, "another reason")
