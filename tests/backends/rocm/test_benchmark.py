"""The benchmark against AITER, on the CPU with a stand-in that follows the contract of `aiter.fused_moe`."""

import sys
from types import SimpleNamespace

import pytest
import torch

import moe_backends as mb
from benchmarks import amd, grid
from moe_backends.routes import LogicalRoutes


def fused_topk(x, logits, top_k, renormalize):
    weights, ids = logits.softmax(1).topk(top_k)
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids.int()


def fused_moe(x, w1, w2, weights, ids, *, quant_type, w1_scale=None, w2_scale=None):
    def dense(shuffled, scale):
        matrix = shuffled.unshuffled.float()
        rows, columns = {"No": (0, 0), "per_128x128": (128, 128), "per_Token": (1, matrix.shape[2])}[quant_type]
        return matrix * scale.repeat_interleave(rows, 1).repeat_interleave(columns, 2) if rows else matrix

    matrices = {"gate_up": dense(w1, w1_scale), "down": dense(w2, w2_scale)}
    return amd.reference.forward(mb.MoEConfig(256, 128, 4, 2), matrices, x, routes=LogicalRoutes(ids, weights))


@pytest.mark.parametrize("quantization", [None, "fp8-block", "w8a8-fp8"])
def test_both_layers_are_timed_and_checked(monkeypatch, quantization):
    shuffle = SimpleNamespace(shuffle_weight=lambda matrix, layout: SimpleNamespace(unshuffled=matrix))
    kinds = SimpleNamespace(No="No", per_128x128="per_128x128", per_Token="per_Token")
    dtypes, ops = SimpleNamespace(fp8=torch.float8_e4m3fnuz), SimpleNamespace(shuffle=shuffle)
    monkeypatch.setitem(sys.modules, "aiter", SimpleNamespace(QuantType=kinds, dtypes=dtypes, ops=ops))
    monkeypatch.setitem(sys.modules, "aiter.ops.shuffle", shuffle)
    monkeypatch.setitem(sys.modules, "aiter.fused_moe", SimpleNamespace(fused_moe=fused_moe, fused_topk=fused_topk))
    monkeypatch.setattr(amd, "mb", SimpleNamespace(MoELayer=lambda shape, *_: mb.MoELayer(shape, "cpu", "portable")))
    monkeypatch.setattr(grid, "random", lambda *size: torch.randn(size).bfloat16())
    monkeypatch.setattr(grid, "graph_us", lambda layer, batches: 1)
    monkeypatch.setattr(grid, "TOKENS", (9,))
    rows = list(amd.measure(mb.MoEConfig(256, 128, 4, 2, quantization=quantization), amd.find_aiter()))
    assert [row[:2] for row in rows] == [(9, "moe_backends"), (9, "aiter")]
    assert max(float(row[3]) for row in rows) < (0.08 if quantization else 0.01)


def test_the_unrelated_package_named_aiter_is_not_taken_for_amds(monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter", SimpleNamespace(__path__=[], __spec__=None))
    assert amd.find_aiter() is None
