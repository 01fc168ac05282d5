"""Random changes to a model, some refused or interrupted, while a second thread calls it.

The expected outputs come from a twin, which gets the same changes alone and whole.
"""

import contextlib
import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moe_backends as mb
from moe_backends.testing.adapters import random_adapter
from tests.support.interrupting import Interrupting
from tests.support.models import logits, small_model


def changes_for(model, quantization):
    """Return functions of a model by name. Repeating one changes nothing more."""
    mb.accelerate(other := small_model("qwen2_moe"), quantization)
    states, dense = [copy.deepcopy(each.state_dict()) for each in (model, other)], small_model("qwen2_moe").state_dict()
    config = model.model.layers[0].mlp.layer.config
    adapter = mb.lora.Adapter({n: random_adapter(config, 2, seed=n) for n in (0, 1)})
    mb.load_adapter(model, adapter)

    def refuse(each):
        with pytest.raises(RuntimeError, match="size mismatch"):
            each.load_state_dict(states[1] | {"lm_head.weight": torch.ones(3)})

    def accelerate_again(each):
        with pytest.raises(ValueError, match="accelerated already"):
            mb.accelerate(each, "w4a16")

    def update(name):
        return lambda each: mb.update_weights(each, [(name, dense[name])])

    return {
        "load": lambda each: each.load_state_dict(states[0]),
        "load another": lambda each: each.load_state_dict(states[1]),
        "refuse": refuse,
        "update experts": update("model.layers.1.mlp.experts.gate_up_proj"),
        "update a router": update("model.layers.0.mlp.gate.weight"),
        "update the shared expert": update("model.layers.0.mlp.shared_expert.up_proj.weight"),
        "select": lambda each: mb.select_adapters(each, 0),
        "select none": lambda each: mb.select_adapters(each, -1),
        "convert": lambda each: each.to("cpu", torch.float32),
        "accelerate again": accelerate_again,
    }


def outputs_of(model, count):
    """Return the output of each call, or None for a call that was refused after an interrupted change."""
    outputs = []
    for _ in range(count):
        try:
            outputs.append(logits(model))
        except RuntimeError as error:
            if "interrupted" not in str(error) and "not loaded" not in str(error):
                raise
            outputs.append(None)
    return outputs


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize(("quantization", "seed"), [(None, 0), ("w8a16", 1)])
def test_each_output_is_that_of_the_state_before_or_after(quantization, seed):
    mb.accelerate(model := small_model("qwen2_moe"), quantization)
    changes, rng = changes_for(model, quantization), random.Random(seed)
    twin = copy.deepcopy(model)
    after, interruptions = logits(twin), 0
    with ThreadPoolExecutor(1) as pool:
        for name in rng.sample(list(changes) * 4, 4 * len(changes)):
            changes[name](twin)
            before, after, is_whole = after, logits(twin), False
            calls, count = pool.submit(outputs_of, model, 2), rng.choice([10**9, int(2 ** rng.uniform(0, 9))])
            with contextlib.suppress(KeyboardInterrupt), Interrupting(count, KeyboardInterrupt):
                changes[name](model)
                is_whole = True
            for got in calls.result() + outputs_of(model, 1):
                assert not is_whole if got is None else torch.equal(got, before) or torch.equal(got, after), name
            if not is_whole:
                interruptions += 1
                model.load_state_dict(twin.state_dict())  # an interrupted write of up marks the gate as not loaded too
                changes[name](model)
            assert torch.equal(logits(model), after), name
    assert interruptions
