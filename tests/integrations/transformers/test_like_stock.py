"""Whatever a user does to a stock model gives the same result on an accelerated one.

Each job takes a model and a function that accelerates it or does nothing, and returns tensors to compare.
"""

import copy
import gc
import io
import weakref

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import moe_backends as mb
from tests.support.cases import assert_close
from tests.support.models import logits, small_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

# A gated shared expert; groups and a selection bias; transposed, interleaved experts with biases; other names in
# checkpoints; a shared expert that the decoder layer calls; experts that take no routes; a router of its own.
FAMILIES = ["qwen2_moe", "deepseek_v3", "gpt_oss", "mixtral", "granitemoehybrid", "llama4_text", "phimoe"]
TOKENS = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(2))
JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


def block_of(model):
    return [each for each in model.modules() if "experts" in each._modules and not isinstance(each, mb.MoELayer)][-1]


def router_of(model):
    return next(child for name, child in block_of(model).named_children() if name in ("gate", "router"))


def gradients(model):
    model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@job
def save_and_reopen(model, prepare, folder):
    prepare(model).save_pretrained(folder)
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    return saved | {"logits": logits(type(model).from_pretrained(folder))}


@job
def save_with_other_libraries(model, prepare, folder):
    """Accelerate drops tensors that share a storage, and safetensors refuses those that are not contiguous."""
    accelerate.Accelerator(cpu=True).save_model(prepare(model), folder)
    safetensors.torch.save_model(model, folder / "other.safetensors")
    return {f"{path.name} {k}": t for path in folder.iterdir() for k, t in safetensors.torch.load_file(path).items()}


@job
def deepcopy_and_pickle(model, prepare, folder):
    torch.save(prepare(model), file := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    want = logits(model)
    assert all(torch.equal(logits(each), want) for each in copies)
    for parameter in model.parameters():
        parameter.data.mul_(2)
    return {"changed": logits(model), "copy": logits(copies[0]), "unpickled": logits(copies[1])}


@job
def cast(model, prepare, folder):
    model.set_experts_implementation("eager")  # the default has no float64
    double = logits(prepare(model).double())
    assert logits(model.bfloat16()).dtype == torch.bfloat16
    return {"double": double, "float": logits(model.float())}


@job
def load_on_the_meta_device(model, prepare, folder):
    state, buffers = copy.deepcopy(model.state_dict()), dict(model.named_buffers())
    prepare(model).to("meta").load_state_dict(state, assign=True)
    for name, buffer in buffers.items():
        accelerate.utils.set_module_tensor_to_device(model, name, "cpu", buffer)
    return {"logits": logits(model)}


def hooked(model):
    seen = {}
    for name, module in block_of(model).named_modules():
        if name and "layer" not in name and not name.startswith("experts."):  # our experts call no `act_fn`
            module.register_forward_hook(lambda module, inputs, output, name=name: seen.update({name: output}))
    block_of(model).experts.register_forward_hook(lambda module, inputs, output: 2 * output)
    return seen


def outputs(model, seen):
    return {"logits": logits(model)} | {name: t[0] if isinstance(t, tuple) else t for name, t in seen.items()}


@job
def hook_afterwards(model, prepare, folder):
    return outputs(model, hooked(prepare(model)))


@job
def hook_first(model, prepare, folder):
    seen = hooked(model)
    prepare(model)
    assert not seen
    return outputs(model, seen)


@job
def change_attributes(model, prepare, folder):
    results, block, router = {}, block_of(prepare(model)), router_of(model)
    changes = [(router, "top_k", 2), (router, "norm_topk_prob", None), (router, "routed_scaling_factor", 3.0)]
    changes += [(block.experts, "act_fn", nn.Mish()), (block.experts, "limit", 0.1)]
    changes += [(each, "act_fn", nn.Tanh()) for name, each in model.named_modules() if name.endswith("shared_expert")]
    for index, (module, name, value) in enumerate(changes):
        if hasattr(module, name) and not (name == "top_k" and hasattr(block, name)):
            old = getattr(module, name)
            setattr(module, name, not old if value is None else value)
            results[f"{index} {name}"] = logits(model)
            setattr(module, name, old)
    return results | {"as before": logits(model)}


@job
def replace_tensors_and_modules(model, prepare, folder):
    block, results = block_of(prepare(model)), {}
    block.experts.down_proj = nn.Parameter(-block.experts.down_proj)
    for name, parameter in model.named_parameters():
        if "shared" in name:
            parameter.data = parameter.data.flip(0)
    results["tensors"] = logits(model)
    name = "gate" if hasattr(block, "gate") else "router"
    setattr(block, name, copy.deepcopy(router_of(model)))
    router_of(model).weight.data.neg_()
    return results | {"router": logits(model)}


@job
def add_biases(model, prepare, folder):
    for module in block_of(prepare(model)).modules():
        if isinstance(module, nn.Linear) and module.bias is None:
            module.bias = nn.Parameter(torch.linspace(-1, 1, module.out_features))
    return {"logits": logits(model)}


@job
def subclass_the_experts(model, prepare, folder):
    experts = block_of(prepare(model)).experts

    class Doubled(type(experts)):
        def forward(self, *arguments, **keywords):
            return 2 * super().forward(*arguments, **keywords)

    experts.__class__ = Doubled
    return {"logits": logits(model)}


@job
def differentiate_with_torch_func(model, prepare, folder):
    model.set_experts_implementation("eager")
    logits(prepare(model))
    parameters = {name: each.detach() for name, each in model.named_parameters()}
    return torch.func.grad(lambda given: torch.func.functional_call(model, given, TOKENS)[0].square().mean())(
        parameters
    )


@job
def train_with_gradient_checkpointing(model, prepare, folder):
    prepare(model).gradient_checkpointing_enable()
    return gradients(model.train())


@job
def generate(model, prepare, folder):
    options = {"max_new_tokens": 4, "num_beams": 2, "return_dict_in_generate": True, "output_logits": True}
    return {"logits": torch.stack(prepare(model).generate(TOKENS[:1], **options).logits)}


def with_lora(model):
    targets = ["q_proj", "shared_expert_gate", "shared_mlp.input_linear"]
    options = {"target_modules": targets, "init_lora_weights": False}
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_parameters=["experts.down_proj"], **options))


def lora_results(model):
    results = gradients(model) | {"adapted": logits(model)}
    with model.disable_adapter():
        results["disabled"] = logits(model)
    return results | {"merged": logits(model.merge_and_unload())}


@job
def peft_afterwards(model, prepare, folder):
    return lora_results(with_lora(prepare(model)))


@job
def peft_first(model, prepare, folder):
    return lora_results(prepare(with_lora(model)))


def dispatched(model, folder):
    device_map = {name: "cpu" for name, _ in model.named_children() if name != "model"}
    device_map |= {f"model.{name}": "cpu" for name, _ in model.model.named_children() if name != "layers"}
    return accelerate.dispatch_model(
        model, device_map | {"model.layers.0": "cpu", "model.layers.1": "disk"}, offload_dir=folder
    )


@job
def offload_afterwards(model, prepare, folder):
    return {"logits": logits(dispatched(prepare(model), folder)), "again": logits(model)}


@job
def offload_first(model, prepare, folder):
    result = logits(prepare(dispatched(model, folder)))
    assert block_of(model).experts.down_proj.is_meta
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    return {"logits": result, "without hooks": logits(model)}


def accelerated(model, *arguments):
    assert "nothing" not in [entry.taken for entry in mb.accelerate(model, *arguments).entries]
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", JOBS)
def test_a_job_gives_the_stock_result(name, family, tmp_path):
    if (name, family) == ("train_with_gradient_checkpointing", "phimoe"):
        pytest.skip("its router samples at random in training")
    stock, results = small_model(family), []
    for side, prepare in (("stock", lambda model: model), ("ours", accelerated)):
        (tmp_path / side).mkdir()
        results.append(JOBS[name](copy.deepcopy(stock), prepare, tmp_path / side))
    want, got = results
    assert got.keys() == want.keys()
    for key in want:
        assert got[key].dtype == want[key].dtype, key
        torch.testing.assert_close(got[key], want[key], rtol=1e-3, atol=1e-4 * want[key].abs().max().item(), msg=key)


@pytest.mark.parametrize("name", ["hook_afterwards", "peft_afterwards", "peft_first", "offload_first", "cast"])
def test_the_layer_still_runs_the_experts(name, tmp_path):
    JOBS[name](model := small_model("qwen2_moe"), accelerated, tmp_path)
    layer = block_of(model).layer
    layer.expert_load(reset=True)
    logits(model)
    assert layer.expert_load().sum() == 22 * 3


def test_the_whole_block_runs_on_the_layer_again_once_a_change_is_undone(monkeypatch):
    model, calls = accelerated(small_model("qwen2_moe")), []
    block = block_of(model)
    block.layer.register_forward_pre_hook(lambda *call: calls.append(call[2]), with_kwargs=True)
    for module in (block.gate, block.shared_expert.up_proj):
        with module.register_forward_hook(lambda *arguments: None):
            logits(model)
    logits(model)
    assert [("routes" in call, call["add_shared"]) for call in calls] == [(True, False), (False, False), (False, True)]


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "phimoe"])
@pytest.mark.parametrize("quantization", [None, "w8a16"])
def test_a_compiled_model_follows_changes(family, quantization):
    model = accelerated(small_model(family), quantization)
    torch.compiler.reset()
    block, x = block_of(model), torch.randn(1, 5, 32)
    compiled = torch.compile(block, fullgraph=family != "phimoe", backend="eager")
    with torch.no_grad():
        for _ in range(2):
            assert_close(compiled(x)[0], block(x)[0])
            router_of(model).weight = nn.Parameter(-router_of(model).weight)
            router_of(model).top_k = 2


@pytest.mark.parametrize("quantization", [None, "w8a16"])
def test_deleting_a_model_frees_it_at_once(quantization):
    model = accelerated(small_model("qwen2_moe"), quantization)
    logits(model)
    gc.collect()
    tensors = [weakref.ref(tensor) for tensor in (*model.parameters(), *model.buffers())]
    gc.disable()
    try:
        del model
        assert not [each for each in tensors if each() is not None]
    finally:
        gc.enable()


def train(model, folder, resume=None):
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, per_device_train_batch_size=2, learning_rate=0.05, optim="sgd",
        use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    rows = torch.randint(3, 64, (8, 9), generator=torch.Generator().manual_seed(3))
    data = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, arguments, train_dataset=data).train(resume and str(resume))
    return logits(model.eval())


@pytest.mark.parametrize("family", ["qwen2_moe", "mixtral", "gpt_oss", "granitemoehybrid"])
def test_trainer_saves_and_resumes(family, tmp_path):
    stock = small_model(family)
    ours, resumed = (accelerated(copy.deepcopy(stock)) for _ in range(2))
    before, want = logits(stock), train(stock, tmp_path / "stock")
    assert (want - before).norm() > 0.01 * before.norm()
    assert_close(train(ours, tmp_path / "ours"), want, 1e-4)
    assert_close(train(resumed, tmp_path / "resumed", tmp_path / "ours/checkpoint-2"), logits(ours), 1e-5)


# With quantized experts there is no stock model to compare with, but there is the restored one.


def quantized_and_restored(family):
    model = accelerated(small_model(family), "w8a16")
    mb.restore(restored := copy.deepcopy(model))
    return model, restored


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_model_is_offloaded_before_or_after(family, tmp_path):
    stock = small_model(family)
    want = logits(accelerated(copy.deepcopy(stock), "w8a16"))
    assert_close(logits(dispatched(accelerated(copy.deepcopy(stock), "w8a16"), tmp_path / "after")), want, 1e-4)
    buffers_too = accelerated(copy.deepcopy(stock), "w8a16")
    accelerate.cpu_offload(buffers_too.model.layers[1], "cpu", offload_buffers=True)
    for model in (buffers_too, accelerated(dispatched(stock, tmp_path / "before"), "w8a16")):
        assert_close(logits(model), want, 1e-4)
        assert [each for each in model.modules() if isinstance(each, mb.MoELayer)][-1].experts.down.is_meta


@pytest.mark.parametrize("family", FAMILIES)
def test_the_modules_of_a_quantized_block_can_be_hooked(family):
    results = []
    for model in quantized_and_restored(family):
        router_of(model).register_forward_hook(lambda *arguments: None)
        block_of(model).experts.register_forward_hook(lambda module, inputs, output: 2 * output)
        for name, module in model.named_modules():
            if name.endswith(("shared_expert", "shared_experts", "shared_mlp")):
                module.register_forward_hook(lambda module, inputs, output: -output)
        results.append(logits(model))
    assert_close(*results, 1e-4)


def test_attention_trains_with_peft_over_quantized_experts():
    results = []
    for model in quantized_and_restored("qwen2_moe"):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "shared_expert_gate"], init_lora_weights=False)
        results.append(torch.cat([each.flatten() for each in gradients(peft.get_peft_model(model, config)).values()]))
    assert_close(*results, 1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.experts, "act_fn", nn.Mish()),
        lambda block: setattr(block.experts, "down_proj", nn.Parameter(torch.zeros(16, 32, 24))),
        lambda block: block.shared_expert.up_proj.register_forward_hook(lambda *arguments: None),
        lambda block: setattr(block.shared_expert.up_proj, "weight", nn.Parameter(torch.zeros(40, 32))),
    ],
)
def test_a_change_that_needs_dense_weights_says_so(change):
    model = accelerated(small_model("qwen2_moe"), "w8a16")
    change(block_of(model))
    with pytest.raises(RuntimeError, match=r"weights are quantized.*moe_backends.restore"):
        logits(model)


@pytest.mark.parametrize("use", [lambda t: t.shape, lambda t: t[0], torch.relu, lambda t: setattr(t, "data", 0)])
def test_a_quantized_parameter_says_what_became_of_it(use):
    experts = block_of(accelerated(small_model("mixtral"), "w8a16")).experts
    with pytest.raises((AttributeError, TypeError), match=r"experts.down_proj is quantized.*update_weights"):
        use(experts.down_proj)


def test_a_copy_of_a_layer_is_converted_without_its_block():
    mb.accelerate(model := small_model("qwen2_moe"))
    layer, x = copy.deepcopy(block_of(model).layer), torch.randn(3, 32).bfloat16()
    gc.collect()
    assert torch.equal(layer.bfloat16()(x), block_of(model.bfloat16()).layer(x))


@torch.no_grad()
def test_a_shared_matrix_that_was_transposed_in_place_is_read_as_it_is():
    stock = small_model("qwen2_moe", shared_expert_intermediate_size=32)
    mb.accelerate(model := copy.deepcopy(stock))
    for each in (stock, model):
        weight = block_of(each).shared_expert.up_proj.weight
        weight.data = weight.data.T
    assert_close(logits(model), logits(stock), 1e-4)


def test_data_parallel_refuses_quantized_experts():
    mb.accelerate(model := small_model("qwen2_moe"), "w8a16")
    with pytest.raises(RuntimeError, match="use DistributedDataParallel"):
        block_of(model)._replicate_for_data_parallel()
