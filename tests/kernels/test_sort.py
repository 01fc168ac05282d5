import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton")
from moe_backends.kernels.grouped.sort import Sorter
from moe_backends_cuda.hopper.presorting import Presorter


@given(
    shape=st.sampled_from([(1, 16, 64), (5, 16, 64), (37, 32, 256), (600, 16, 64), (4096, 128, 2048)]),
    routes=st.sampled_from([1, 63, 64, 65, 700, 2500]),
    skew=st.sampled_from([0, 3, 50]),
    seed=st.integers(0, 99),
)
def test_the_schedule_covers_each_route_once_with_its_own_expert(kernels, shape, routes, skew, seed):
    torch.manual_seed(seed)
    experts, block_m, block = shape
    ids = (skew * torch.randn(experts + 2)).softmax(0).multinomial(routes, replacement=True) - 1  # with invalid ids
    sort = Sorter(experts, block_m, block, None, kernels.backend.platform(kernels.device))
    schedule, _ = sort(ids.to(kernels.device), kernels.randn(routes, 1))
    assert schedule.counters.tolist() == [0, 0]
    sorted_token_ids, covered = schedule.sorted_token_ids.cpu(), []
    for tile, (expert, first_tile, start, end) in enumerate(schedule.tiles.tolist()):
        if end:
            start += (tile - first_tile) * block_m
            members = sorted_token_ids[start : min(start + block_m, end)]
            assert set(ids[members].tolist()) == {expert}
            covered += members.tolist()
    assert sorted(covered) == [route for route, expert in enumerate(ids.tolist()) if 0 <= expert < experts]


@pytest.mark.parametrize(("experts", "block", "routes"), [(1, 256, 1), (5, 256, 257), (600, 1024, 2100)])
def test_a_stable_sort_keeps_each_experts_routes_in_order(kernels, experts, block, routes):
    ids = (3 * torch.randn(experts + 2)).softmax(0).multinomial(routes, replacement=True) - 1  # with invalid ids
    sort = Sorter(experts, 16, block, None, kernels.backend.platform(kernels.device), stable=True)
    schedule, _ = sort(ids.to(kernels.device), kernels.randn(routes, 1))
    want = [route for route in ids.argsort(stable=True).tolist() if 0 <= ids[route] < experts]
    assert schedule.sorted_token_ids.tolist() == want + [0] * (routes - len(want))
    assert schedule.offsets.tolist() == [0, *ids[want].bincount(minlength=experts).cumsum(0).tolist()]


@pytest.mark.parametrize(("block_m", "size_k", "groups"), [(8, 32, 1), (8, 416, 4), (8, 288, 0), (6, 32, 1)])
def test_presorting_copies_each_routes_token(kernels, block_m, size_k, groups):
    platform, ids = kernels.backend.platform(kernels.device), torch.randint(-1, 3, (500, 2), device=kernels.device)
    x, scales = kernels.randn(500, size_k, dtype=torch.bfloat16), kernels.randn(500, groups) if groups else None
    schedule, _ = Sorter(3, block_m, 2048, None, platform)(ids, x)
    tokens = schedule.sorted_token_ids[: (ids >= 0).sum()] // 2
    presort = Presorter(2, block_m, size_k, groups, platform)
    for got, source in zip(presort((x, scales), schedule), (x, scales), strict=True):
        assert got is None if source is None else torch.equal(got[: len(tokens)], source[tokens])
