"""Models on two ranks: loading them sharded, and saving one ordinary checkpoint."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moe_backends as mb
from moe_backends.checkpoints import shards
from tests.support.cases import assert_close
from tests.support.models import logits
from tests.support.ranks import Layout, run_ranks
from tests.support.saved import aligned_model, open_stock, tensors_in

WIDTHS = dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 256)
CASES = {
    "dense": ("source", {}),
    "w4a16": ("source", {"quantization": mb.Quantization("w4a16", scale_dtype=torch.float32)}),
    "fp8": ("source", {"quantization": {1: "fp8-block"}}),
    "requantized": ("fp8", {"quantization": "nvfp4", "requantize": True}),
}
LAYOUTS = [Layout(2, 1), Layout(1, 2)]


def _load_and_save(folder, wanted):
    for layout in LAYOUTS:
        parallel = mb.Parallel(*layout.groups())
        for name, (source, options) in CASES.items():
            model = mb.load_model(folder / source, "cpu", parallel=parallel, **options)
            assert_close(logits(model), wanted[name], 2e-3 if name == "fp8" else 1e-4)
            model.save_pretrained(folder / f"{name}-{layout}")
            assert (folder / f"{name}-{layout}/config.json").exists()

    error = OSError if dist.get_rank() == 0 else RuntimeError
    for owner, name in [(shards.ShardWriter, "__init__"), (shards.ShardWriter, "add"), (shards, "save_file")]:
        with mock.patch.object(owner, name, side_effect=OSError("full")), pytest.raises(error, match="full"):
            model.save_pretrained(folder / "failed")
    assert_close(logits(model), wanted["requantized"], 1e-4)


@pytest.mark.filterwarnings("ignore:only moe_backends will open")
def test_two_ranks_save_the_tensors_that_one_would(tmp_path):
    stock = aligned_model("qwen2_moe", torch.float32, **WIDTHS)
    stock.save_pretrained(tmp_path / "source")
    wanted = {}
    for name, (source, options) in CASES.items():
        model = mb.load_model(tmp_path / source, "cpu", **options)
        model.save_pretrained(tmp_path / name)
        wanted[name] = logits(model if options else stock)
    run_ranks(2, _load_and_save, tmp_path, wanted)

    assert not (tmp_path / "failed").exists()
    for layout in LAYOUTS:
        for name in CASES:
            folder = tmp_path / f"{name}-{layout}"
            torch.testing.assert_close(tensors_in(folder), tensors_in(tmp_path / name), rtol=0, atol=0)
            assert (folder / "config.json").read_text() == (tmp_path / name / "config.json").read_text()
            if name != "requantized":  # transformers does not quantize the activations of block FP8
                assert_close(logits(open_stock(folder)), wanted[name], 0.05 if name == "fp8" else 1e-4)
