import pytest
import torch

import moe_backends as mb
from moe_backends.routes import LocalRoutes
from moe_backends.specs import experts_specs
from tests.support.cases import assert_close, with_platform

pytest.importorskip("triton")
import triton
import triton.language as tl

from moe_backends.kernels.grouped.combine import Combiner
from moe_backends.kernels.launch.platform import DISCARDED_LINE
from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.kernels.projection import projections


@triton.jit
def spoil(pointers, mask):
    LINE: tl.constexpr = DISCARDED_LINE * 8 // pointers.dtype.element_ty.primitive_bitwidth
    tl.store(pointers[:, :, None] + tl.arange(0, LINE)[None, None, :], float("nan"), mask[:, :, None])


@pytest.fixture
def discarding(kernels):
    """In the interpreter, a discard writes NaN to its lines. On a GPU their contents are undefined."""
    return with_platform(kernels, discard=spoil, max_cached_bytes=2**20) if kernels.device.type == "cpu" else kernels


def test_a_layer_reads_no_discarded_line(discarding):
    discarding.check(mb.MoEConfig(128, 32, 4, 3), 11)


@pytest.mark.parametrize(
    ("hidden", "dtype", "offset", "is_discarded"),
    [
        (1088, torch.bfloat16, 64, True),
        (96, torch.float32, 32, True),
        (96, torch.bfloat16, 64, False),
        (128, torch.float16, 8, False),
    ],
)
def test_it_discards_only_whole_lines_of_its_own_rows(discarding, hidden, dtype, offset, is_discarded):
    (spec,), tokens, top_k = experts_specs(mb.MoEConfig(hidden, 32, 4, 3, dtype=dtype)), 5, 3
    platform = discarding.backend.platform(discarding.device)
    combine = Combiner(projections(spec, [(0, 0, 1)] * 2, QuantStrategy())[1], platform)
    memory = discarding.randn((tokens * top_k + 3) * hidden, dtype=dtype)
    start = -memory.data_ptr() % 128 // dtype.itemsize + offset
    end, before = start + tokens * top_k * hidden, memory.clone()
    rows, out = memory[start:end].view(-1, hidden), memory.new_empty((tokens, hidden))
    routes = LocalRoutes(torch.randint(4, (tokens, top_k), device=discarding.device), discarding.randn(tokens, top_k))

    combine(rows, routes, None, out)

    assert_close(out, (before[start:end].view(tokens, top_k, hidden) * routes.weights[:, :, None]).sum(1))
    assert torch.equal(memory[:start], before[:start])
    assert torch.equal(memory[end:], before[end:])
    if not (is_discarded and platform.discard):
        assert torch.equal(memory, before)
    elif discarding.device.type == "cpu":
        assert rows.isnan().all()
