import pytest
import torch

import moe_backends as mb
from moe_backends.routes import LocalRoutes
from moe_backends.specs import experts_specs
from tests.support.cases import assert_close

pytest.importorskip("triton")
from moe_backends.kernels.grouped.combine import Combiner
from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.kernels.projection import projections


@pytest.mark.parametrize(
    ("hidden", "dtype", "offset", "is_discarded"),
    [
        (1088, torch.bfloat16, 64, True),
        (96, torch.float32, 32, True),
        (96, torch.bfloat16, 64, False),
        (128, torch.float16, 8, False),
    ],
)
def test_it_discards_only_whole_lines_of_its_own_rows(kernels, hidden, dtype, offset, is_discarded):
    """The interpreter writes NaN to a discarded line. On a GPU its contents are undefined."""
    (spec,), tokens, top_k = experts_specs(mb.MoEConfig(hidden, 32, 4, 3, dtype=dtype)), 5, 3
    platform = kernels.backend.platform(kernels.device)
    combine = Combiner(projections(spec, [(0, 0, 1)] * 2, QuantStrategy())[1], platform)
    memory = kernels.randn((tokens * top_k + 3) * hidden, dtype=dtype)
    start = -memory.data_ptr() % 128 // dtype.itemsize + offset
    end, before = start + tokens * top_k * hidden, memory.clone()
    rows, out = memory[start:end].view(-1, hidden), memory.new_empty((tokens, hidden))
    routes = LocalRoutes(torch.randint(4, (tokens, top_k), device=kernels.device), kernels.randn(tokens, top_k))

    combine(rows, routes, None, out)

    assert_close(out, (before[start:end].view(tokens, top_k, hidden) * routes.weights[:, :, None]).sum(1))
    assert torch.equal(memory[:start], before[:start])
    assert torch.equal(memory[end:], before[end:])
    if not (is_discarded and platform.discard):
        assert torch.equal(memory, before)
    elif kernels.device.type == "cpu":
        assert rows.isnan().all()
