"""Which layers the plugin takes, which it leaves to vLLM, and what it logs."""

import importlib.util
import subprocess
import sys

import pytest
import torch
import transformers
import vllm
from vllm import envs
from vllm.config import LoRAConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.custom_op import PluggableLayer, op_registry, op_registry_oot
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.model_loader import get_model, utils
from vllm.model_executor.models.granitemoe import GraniteMoeForCausalLM
from vllm.plugins import load_general_plugins

import moe_backends as mb
from moe_backends.integrations.engine.report import abbreviate_names
from moe_backends.integrations.vllm import register
from moe_backends.integrations.vllm.method import BackendMethod
from moe_backends.portable.backend import PortableBackend
from moe_backends.runtime import discovery
from tests.integrations.vllm.checkpoints import checkpoint, quant_config
from tests.integrations.vllm.engine import Layer, assert_matches
from tests.support.engines import FP8, GPTQ, compressed, config_of

pytestmark = pytest.mark.usefixtures("one_rank", "stock_vllm")


def state():
    wrapped = [dict(vars(owner)) for owner in (utils, fused_moe.RoutedExperts, MoERunner)]
    return dict(op_registry), dict(op_registry_oot), dict(envs.environment_variables), *wrapped


def assert_is_stock():
    layer = Layer(config_of())
    assert type(layer.experts) is fused_moe.RoutedExperts
    assert type(layer.method) is fused_moe.UnquantizedFusedMoEMethod


@pytest.mark.parametrize("setting", [None, "", "0"])
def test_the_disabled_plugin_changes_nothing(setting, monkeypatch, log):
    if setting is not None:
        monkeypatch.setenv("MOE_BACKENDS_VLLM", setting)
    before = state()
    load_general_plugins()
    assert state() == before
    assert_is_stock()
    assert log == []


def test_the_disabled_plugin_does_not_import_vllm():
    code = """if True:
        import importlib.metadata, sys
        importlib.metadata.entry_points(group="vllm.general_plugins")["moe_backends"].load()()
        print([name for name in sys.modules if "vllm" in name or name == "transformers"])"""
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert found.stdout.strip() == "['moe_backends.integrations.vllm']"


def test_registering_again_changes_nothing(plugin, log):
    before = state()
    register()
    assert state() == before
    assert log == []


def test_the_plugin_changes_the_compile_cache_key(monkeypatch):
    before = envs.compile_factors()
    monkeypatch.setenv("MOE_BACKENDS_VLLM", "1")
    register()
    assert envs.compile_factors() != before


@pytest.mark.parametrize(
    ("setting", "version", "warning"),
    [("yes", "0.33.0", "only 1 switches it on"), ("1", "0.34.0", "needs vLLM 0.33, not 0.34.0")],
)
def test_it_warns_when_it_cannot_start(setting, version, warning, monkeypatch, log):
    monkeypatch.setenv("MOE_BACKENDS_VLLM", setting)
    monkeypatch.setattr(vllm, "__version__", version)
    load_general_plugins()
    assert_is_stock()
    assert [line.startswith("WARNING") and warning in line for line in log] == [True]


class OwnExperts(fused_moe.RoutedExperts):
    pass


def test_another_plugins_replacement_is_kept(monkeypatch, log):
    PluggableLayer.register_oot(OwnExperts, name="RoutedExperts")
    monkeypatch.setenv("MOE_BACKENDS_VLLM", "1")
    load_general_plugins()
    assert type(Layer(config_of()).experts) is OwnExperts
    assert log == [f"WARNING moe_backends takes no layer: {__name__} has already replaced vLLM's RoutedExperts"]


def assert_left(log, reason, **options):
    """Assert that vLLM uses its own method, or raises its own error if it has no CPU kernel for the layer."""
    try:
        method = Layer(config_of(), **options).method
    except (NotImplementedError, ValueError) as error:
        method = error
    assert not isinstance(method, BackendMethod)
    assert "support" in str(method) or not isinstance(method, Exception)
    (line,) = log
    assert line.startswith("WARNING moe_backends leaves to vLLM layers.0.experts")
    assert reason in line


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (FP8 | {"weight_block_size": [64, 64]}, "64 x 64"),
        (compressed(num_bits=2), "2 bits"),
        (compressed(group_size=16), "group size is 16"),
        (
            compressed(
                {"num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": False}, layout="int-quantized"
            ),
            "activations have zero points",
        ),
        (GPTQ | {"group_size": -1}, "scales are per channel"),
    ],
)
def test_other_formats_are_left(entry, reason, plugin, log):
    assert_left(log, reason, quant_config=quant_config(entry))


def test_mxfp4_is_left_to_fp4_tensor_cores(plugin, log, monkeypatch):
    choice = mxfp4.Mxfp4MoeBackend.DEEPGEMM_MXFP4, None
    monkeypatch.setattr(mxfp4, "select_deepseek_v4_mxfp4_moe_backend", lambda config: choice)
    assert_left(log, "on DEEPGEMM_MXFP4", quant_config=quant_config(FP8 | {"store_dtype": "mxfp4"}))


def test_a_subclass_of_a_method_is_left(plugin, log, monkeypatch):
    class OwnMethod(fused_moe.UnquantizedFusedMoEMethod):
        pass

    monkeypatch.setitem(op_registry_oot, "UnquantizedFusedMoEMethod", OwnMethod)
    assert_left(log, "its method is OwnMethod")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "relu2"}, "equals relu2"),
        ({"activation": "situ", "activation_situ_beta": 1.0}, "equals situ"),
        ({"activation": "gelu", "swiglu_limit": 3.0}, "equals gelu, limit=3.0"),
        ({"activation": "swigluoai", "swiglu_limit": 3.0}, "equals swigluoai, limit=3.0"),
        ({"swiglu_limit": 3.0, "swiglu_alpha": 1.5}, "equals silu, limit=3.0, alpha=1.5"),
        ({"activation": "swigluoai_uninterleave", "swiglu_limit": 3.0, "swiglu_beta": 0.5}, "beta=0.5"),
        ({"activation": "swigluoai", "quant_config": quant_config(FP8)}, "interleaved"),
    ],
)
def test_other_experts_are_left(options, reason, plugin, log):
    assert_left(log, reason, **options)


def test_the_weight_cache_daemon_keeps_vllms_layout(plugin, log):
    daemon = importlib.util.find_spec("vllm.model_executor.model_loader.weight_cache.daemon")
    eval("assert_left(log, 'weight cache daemon')", {"__spec__": daemon, "assert_left": assert_left, "log": log})


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("lora_config", LoRAConfig(max_loras=8, max_lora_rank=64), "max_lora_rank is 512, more than 256"),
        ("lora_config", LoRAConfig(fully_sharded_loras=True), "fully sharded"),
        ("lora_config", LoRAConfig(enable_moe_shared_loras=True), "share factors"),
        ("lora_config", LoRAConfig(lora_dtype=torch.float16), "adapters are in torch.float16"),
        ("parallel_config.enable_elastic_ep", True, "elastic"),
        ("load_config.load_format", "ipc_cache", "--load-format ipc_cache"),
        ("parallel_config.all2all_backend", "passthrough", "all-to-all backend is passthrough"),
        ("kernel_config.moe_backend", "triton", "--moe-backend asks for triton"),
        ("offload_config.uva.cpu_offload_gb", 1, "offloaded"),
    ],
)
def test_other_deployments_are_left(path, value, reason, plugin, log):
    engine = owner = VllmConfig()
    *parents, field = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    setattr(owner, field, value)
    assert_left(log, reason, engine=engine)


def test_an_all_to_all_with_its_own_format_is_left(plugin, log, monkeypatch):
    monkeypatch.setattr(fused_moe.FusedMoEParallelConfig, "use_all2all_kernels", True)  # as with several ranks
    engine = VllmConfig()
    engine.parallel_config.all2all_backend = "nixl_ep"
    assert_left(log, "all-to-all backend is nixl_ep", engine=engine)


@pytest.mark.parametrize(("variable", "value"), [("VLLM_BATCH_INVARIANT", "1"), ("VLLM_MARLIN_INPUT_DTYPE", "int8")])
def test_vllms_own_environment_variables_take_precedence(variable, value, plugin, log, monkeypatch):
    engine = VllmConfig()
    monkeypatch.setenv(variable, value)
    assert_left(log, variable, engine=engine)


@pytest.mark.parametrize(
    "entry", [FP8 | {"ignored_layers": ["layers.0.experts"]}, compressed(ignore=[r"re:layers\.0\..*"])]
)
def test_a_layer_that_the_checkpoint_leaves_dense_is_taken_as_dense(entry, plugin):
    config = config_of()
    stored = checkpoint(config)
    assert_matches(Layer(config, stored, quant_config=quant_config(entry)), config, stored.weights)


class Another(PortableBackend):
    name, priority = "another", -1


class OwnLayout(Another):
    def build(self, spec, device):
        return object()


def test_moe_backend_picks_the_backend_and_never_falls_back(plugin, log, monkeypatch):
    installed = {**discovery.plugins(), "another": Another()}
    monkeypatch.setattr(discovery, "plugins", lambda: installed)
    monkeypatch.setenv("MOE_BACKEND", "another")
    Layer(config_of())
    assert log == ["INFO moe_backends takes layers.0.experts and layers like it: backend another, dense float32"]
    monkeypatch.setenv("MOE_BACKEND", "cuda")
    with pytest.raises(mb.BackendError, match="from MOE_BACKEND, cannot be used on cpu"):
        Layer(config_of())


def test_a_backend_with_its_own_layout_is_left(plugin, log, monkeypatch):
    monkeypatch.setattr(discovery, "plugins", lambda: {"another": OwnLayout()})
    assert_left(log, "backend another keeps this format in a layout of its own")


def test_an_accelerator_without_a_backend_of_its_own_is_left(plugin, log):
    engine = VllmConfig()
    engine.device_config.device = torch.device("meta")
    assert_left(log, "only the slow backend portable", engine=engine)


def initialize(layers):
    class Model(torch.nn.Module):
        def __init__(self, vllm_config, prefix):
            super().__init__()
            self.layers = torch.nn.ModuleList(
                fused_moe.FusedMoEFactory(4, 2, 32, 32, prefix=f"layers.{index}.experts", **options)
                for index, options in enumerate(layers)
            )

    utils.initialize_model(VllmConfig(), model_class=Model)


def test_a_deep_model_logs_only_a_few_lines(plugin, log):
    initialize([{}] * 20 + [{"activation": "gelu", "swiglu_limit": 3.0}, {"routed_experts_cls": OwnExperts}, {}])
    taken, left = (
        f"backend {mb.current_backend('cpu').name}, dense float32",
        "no activation of ours equals gelu, limit=3.0",
    )
    assert log == [
        f"INFO moe_backends takes layers.0.experts and layers like it: {taken}",
        f"WARNING moe_backends leaves to vLLM layers.20.experts and layers like it: {left}",
        f"INFO moe_backends takes 21 of 23 MoE layers, layers.{{0-19,22}}.experts: {taken}",
        f"WARNING moe_backends leaves to vLLM 1 of 23 MoE layers, layers.20.experts: {left}",
        "WARNING moe_backends leaves to vLLM 1 of 23 MoE layers, layers.21.experts: "
        "the model has its own class of experts, OwnExperts",
    ]


@pytest.mark.parametrize(
    ("layers", "why"),
    [
        ([], "it has none of vLLM's MoE layers"),
        ([{"routed_experts_cls": OwnExperts}], "all of its MoE layers are left to vLLM"),
    ],
)
def test_taking_nothing_is_a_warning(layers, why, plugin, log):
    initialize(layers)
    assert log[-1] == f"WARNING MOE_BACKENDS_VLLM=1 does nothing for Model: {why}"


def test_names_are_abbreviate_names():
    names = ["a.2.b.0", "a.10.b.0", "a.1.b.0", "mtp.0.experts", "experts"]
    assert abbreviate_names(names) == "a.{1-2,10}.b.0, mtp.0.experts, experts"


def test_a_model_from_vllms_loader_matches_transformers(plugin, log, tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.GraniteMoeConfig(**sizes, vocab_size=64, initializer_range=0.1)
    theirs = transformers.GraniteMoeForCausalLM(config)
    theirs.save_pretrained(tmp_path)
    # Given the class, vLLM does not start a process to inspect it.
    monkeypatch.setattr(vllm.ModelRegistry, "models", dict(vllm.ModelRegistry.models))
    vllm.ModelRegistry.register_model("GraniteMoeForCausalLM", GraniteMoeForCausalLM)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)  # it raises where there is no accelerator
    engine = VllmConfig(model_config=ModelConfig(str(tmp_path), dtype="float32", skip_tokenizer_init=True))
    x = torch.randn(19, 128)
    with torch.no_grad(), set_current_vllm_config(engine):
        model = get_model(vllm_config=engine)
        with set_forward_context(None, engine):
            for ours, original in zip(model.model.layers, theirs.model.layers, strict=True):
                want = original.block_sparse_moe(x[None])[0]
                assert mb.reference.relative_error(ours.block_sparse_moe(x), want) < 1e-5
    assert "takes 2 of 2 MoE layers, model.layers.{0-1}.block_sparse_moe.experts" in "".join(log)
