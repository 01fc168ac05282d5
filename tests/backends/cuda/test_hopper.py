"""The native GEMM on a Hopper GPU."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.testing import gradients
from moe_backends_cuda.backend import CudaBackend
from moe_backends_cuda.hopper.toolchain import Toolchain, ToolchainError
from tests.support.cases import Target, assert_close
from tests.support.hopper import CASES, TRAINING_CASES, Case, needs_hopper

pytestmark = [pytest.mark.gpu, needs_hopper, pytest.mark.filterwarnings("error:using the Triton kernels")]
LARGE = mb.MoEConfig(1024, 512, 64, 8)


def every_tile(cases):
    return [
        pytest.param(case, index, id=f"{name}, {tile.block_m}x{tile.block_n}{', presorted' * tile.presorted}")
        for name, case in cases.items()
        for index, tile in enumerate(tiles.gate_up for tiles in case.tiles)
    ]


@pytest.mark.parametrize(("case", "index"), every_tile(CASES))
def test_odd_shapes(case, index):
    """The longest batch gives an expert several bands."""
    case.check(index, (1, 19, 100, 170, 301, 5000))


@pytest.mark.parametrize(
    ("case", "index"),
    every_tile(
        {
            str(name): Case(dataclasses.replace(LARGE, quantization=name))
            for name in (
                None,
                "fp8-block",
                "w8a8-fp8",
                "w8a8-int8",
                "w4a16",
                "mxfp4",
                "nvfp4",
                "w8a16",
                "mxfp8",
                "w4a8",
            )
        }
    ),
)
def test_a_thousand_calls_give_the_same_bits(case, index):
    """The routing is skewed, and rows change tiles and blocks from call to call."""
    subject = case.subject(index)
    (layer, weights), (x, logits) = subject.layer(case.config), subject.inputs(case.config, 2000)
    logits += torch.linspace(0, 3, logits.shape[1], device=logits.device)
    y, differs = layer(x, logits), torch.zeros((), dtype=torch.bool, device=x.device)
    for _ in range(1000):
        differs |= (layer(x, logits) != y).any()
    assert not differs
    weights = {name: tensor.cuda() for name, tensor in weights.items()}
    want = reference.forward(case.config, weights, x, router_logits=logits, dtype=torch.float32)
    assert ((y - want).norm(dim=1) / want.norm(dim=1)).max() <= 3 * reference.tolerance(case.config)


@pytest.mark.parametrize("name", ["w4a16", "w4a16, fp16", "w4a16, float16 scales", "nvfp4", "w8a16", "mxfp8"])
@pytest.mark.parametrize("index", [0, 2])
def test_a_job_of_few_rows_gives_the_bits_of_a_larger_one(name, index):
    """They use different MMA instructions. The repeats look for a stage that is refilled while it is still read."""
    case = Case(dataclasses.replace(CASES[name].config, hidden_size=2048, num_logical_experts=64, top_k=8))
    subject = case.subject(index)
    (layer, _), (x, logits) = subject.layer(case.config), subject.inputs(case.config, 400)
    want = layer(x, logits)[:20]
    assert torch.stack([layer(x[:20], logits[:20]) == want for _ in range(200)]).all()


@pytest.mark.parametrize(("case", "index"), every_tile(TRAINING_CASES))
def test_gradients_of_odd_shapes(case, index):
    case.check_gradients(index, (19, 170, 3500))


@pytest.mark.parametrize("index", [0, 1])
def test_gradients_of_odd_routes(index):
    case = Case(mb.MoEConfig(288, 160, 5, 2, expert_bias=True))
    gradients.odd_gradients(case.subject(index), case.config)


def test_a_nan_token_spoils_only_its_own_experts_gradients():
    """The wgrad's last step for an expert spans rows of the next one."""
    case = Case(mb.MoEConfig(256, 128, 4, 1))
    subject = case.subject(1)
    (layer, _), (x, _) = subject.layer(case.config), subject.inputs(case.config, 44)
    routes = mb.LogicalRoutes(torch.arange(44, device="cuda")[:, None] // 11, torch.ones(44, 1, device="cuda"))
    x[22] = torch.nan
    layer.requires_grad_()(x, routes=routes).sum().backward()
    for weight in (layer.experts.gate_up, layer.experts.down):
        assert weight.grad.isnan().any((1, 2)).tolist() == [False, False, True, False]


@pytest.mark.parametrize("index", [0, 1])
def test_two_hundred_steps_give_the_same_bits(index):
    subject = Case(LARGE).subject(index)
    (layer, _), (x, logits) = subject.layer(LARGE), subject.inputs(LARGE, 2000)
    logits += torch.linspace(0, 3, logits.shape[1], device=logits.device)
    tensors = x.requires_grad_(), logits.requires_grad_(), *layer.experts.requires_grad_().parameters()
    first, differs = None, torch.zeros((), dtype=torch.bool, device=x.device)
    for _ in range(200):
        found = torch.autograd.grad(layer(x, logits), tensors, x.detach())
        first = first or found
        for got, want in zip(found, first, strict=True):
            differs |= (got != want).any()
    assert not differs


@pytest.mark.parametrize("quantization", [None, "fp8-block", "w4a16"])
def test_an_output_larger_than_l2_has_the_bits_of_a_smaller_one(quantization):
    """The weights are then loaded with other cache hints. In `w4a16`, down's jobs have a single K step."""
    case = Case(mb.MoEConfig(2048, 128, 128, 8, quantization=quantization))
    subject = case.subject(-2)  # the tallest tile, so that one job reads most experts
    (layer, _), (x, logits) = subject.layer(case.config), subject.inputs(case.config, 1600)
    y = layer(x, logits)
    assert torch.equal(y, torch.cat([layer(*half) for half in zip(x.chunk(2), logits.chunk(2), strict=True)]))
    want = reference.forward(case.config, layer.read_weights(), x, router_logits=logits, dtype=torch.float32)
    assert_close(y, want, reference.tolerance(case.config))


def test_a_failed_compile_gives_the_triton_kernels(monkeypatch, tmp_path):
    def fail(self, header):
        raise ToolchainError("the compiler broke")

    monkeypatch.setenv("MOE_BACKENDS_CACHE", str(tmp_path))
    monkeypatch.setattr(Toolchain, "compile", fail)
    with pytest.warns(UserWarning, match="using the Triton kernels, because the compiler broke"):
        Target(CudaBackend(), torch.device("cuda", 0)).check(mb.MoEConfig(256, 128, 67, 8), 600)


def test_the_first_call_may_come_from_a_new_thread():
    gpu, config = Target(CudaBackend(), torch.device("cuda", 0)), mb.MoEConfig(256, 128, 68, 8)
    (layer, weights), x, logits = gpu.layer(config), gpu.randn(600, 256, dtype=config.dtype), gpu.randn(600, 68)
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(layer, x, logits).result()
    assert_close(y, reference.forward(config, weights, x, router_logits=logits))


def test_tokens_that_do_not_start_on_16_bytes():
    subject, config = CASES["bf16"].subject(0), CASES["bf16"].config
    (layer, _), (x, logits) = subject.layer(config), subject.inputs(config, 40)
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    assert torch.equal(layer(shifted, logits), layer(x, logits))


@pytest.mark.parametrize("tokens", [1, 600])
def test_weights_left_on_the_host_are_an_error(tokens):
    layer, _, x = Target(CudaBackend(), torch.device("cuda", 0)).check(mb.MoEConfig(256, 128, 68, 8), tokens)
    layer.experts.down = torch.nn.Parameter(layer.experts.down.cpu(), requires_grad=False)
    with pytest.raises(ValueError, match=r"not on the GPU|cpu tensor"):
        layer(x)


def test_a_bias_of_another_dtype_is_an_error():
    subject, config = CASES["bf16"].subject(0), CASES["bf16"].config
    layer, _ = subject.layer(config)
    layer.experts.down_bias.data = layer.experts.down_bias.float()
    with pytest.raises(ValueError, match=r"a tensor of down has become torch\.float32"):
        layer(*subject.inputs(config, 40))


@pytest.mark.parametrize("index", [0, 5, None], ids=["lowest tile", "tallest tile", "gemv"])
def test_nvfp4_takes_every_finite_scale(index):
    """That includes subnormal and negative ones, which our quantizer seldom or never writes."""
    case = CASES["nvfp4, whole steps"]
    subject = case.decoding_subject() if index is None else case.subject(index)
    layer, _ = subject.layer(case.config)
    for largest in (7, 126):
        scales = layer.experts.down_scale
        scales.copy_(torch.randint_like(scales, largest + 1) | 128 * torch.randint_like(scales, 2))
        subject.compare(layer, {name: tensor.cpu() for name, tensor in layer.read_weights().items()}, 100)


@pytest.mark.parametrize("index", [0, None], ids=["gemm", "gemv"])
@pytest.mark.parametrize(
    ("name", "scale"),
    [
        ("w8a16, one float32 scale", 2**-11 * (1 + 3 / 1024)),  # between two bfloat16 values
        ("w4a16, float16 scales", 2**-7 * (1 + 3 / 1024)),
        ("w8a16, fp16 with float32 scales", 2**-24 * 5.5),  # between two subnormal float16 values
        ("w4a16, fp16 with bfloat16 scales", 2**-24 * 85.5),
    ],
)
def test_a_scale_is_not_rounded_to_the_layers_dtype(name, scale, index):
    """Rounding it would stretch the whole output, by 0.5% in bfloat16. The tolerance alone would let that pass."""
    case = CASES[name]
    subject = case.decoding_subject() if index is None else case.subject(index)
    (layer, _), (x, logits) = subject.layer(case.config), subject.inputs(case.config, 200)
    x *= layer.experts.gate_up_scale.float().mean() / scale
    layer.experts.gate_up_scale.fill_(scale)
    weights = layer.read_weights()
    if index is not None:  # the GEMM rounds each weight, and the errors of only 16 distinct values do not cancel
        weights["gate_up"] = weights["gate_up"].to(case.config.dtype).float()
    want = reference.forward(case.config, weights, x, router_logits=logits, dtype=torch.float32)
    y = layer(x, logits)
    assert_close(y, want, reference.tolerance(case.config))
    assert ((y * want).sum() / want.square().sum()).item() == pytest.approx(1, abs=1.5e-3)


@pytest.mark.parametrize("index", [0, None], ids=["gemm", "gemv"])
@pytest.mark.parametrize("name", ["w8a16, zero points", "w8a16, fp16 with float32 scales", "w4a16, the largest tables"])
def test_zero_points_may_take_any_value(name, index):
    """Our quantizer's zero points stay near 0, but a checkpoint's may lie at either end of the codes."""
    case = CASES[name]
    subject = case.decoding_subject() if index is None else case.subject(index)
    (layer, _), end = subject.layer(case.config), 128 if name.startswith("w8") else 8
    for zeros in (layer.experts.gate_up_zero, layer.experts.down_zero):
        zeros.random_(-end, end)
    subject.compare(layer, {name: tensor.cpu() for name, tensor in layer.read_weights().items()}, 100)


@pytest.mark.parametrize("index", [0, 1])
def test_w8a8_fp8_sums_a_long_row_in_float32(index):
    """An FP8 wgmma that accumulated the whole row would be off by more than 1e-2."""
    case = Case(mb.MoEConfig(14336, 256, 2, 1, quantization="w8a8-fp8"))
    subject = case.subject(index)
    (layer, _), (x, logits) = subject.layer(case.config), subject.inputs(case.config, 200)
    want = reference.forward(case.config, layer.read_weights(), x, router_logits=logits, dtype=torch.float32)
    assert_close(layer(x, logits), want, 7e-3)
