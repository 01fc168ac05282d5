"""A change of state is all or nothing, and no call sees half of one."""

import contextlib
import copy
import dataclasses
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.testing.adapters import mixed_reference, random_adapter
from moe_backends.testing.weights import random_tensors
from tests.support.cases import EVERY_OPTION, Target, assert_close
from tests.support.interrupting import Interrupting

CPU = Target("portable", torch.device("cpu"))
QUANTIZED = dataclasses.replace(EVERY_OPTION, quantization="w4a16")


@dataclasses.dataclass(frozen=True)
class State:
    """What a layer should compute: a seed for its weights, a seed for its adapter in slot 0, and its dtype."""

    weights: int
    adapter: int | None = None
    dtype: torch.dtype = torch.float32


class Machine:
    """A layer, the states that it may be in, and random changes to it."""

    def __init__(self, config, seed):
        self.config, self.random, self.x = config, random.Random(seed), torch.randn(5, config.hidden_size).bfloat16()
        self.ids = torch.tensor([0, -1, 0, 0, -1])
        self.sources = [CPU.layer(config, self.tensors(seed))[0] for seed in range(3)]
        self.layer, self.history, self.expected = copy.deepcopy(self.sources[0]), [State(0)], {}

    def tensors(self, seed):
        tensors = random_tensors(self.config, CPU.device, seed)
        return {name: tensor.bfloat16().float() for name, tensor in tensors.items()}  # so that a cast keeps them

    def placement(self):
        return mb.Placement(self.random.sample([*range(6), *self.random.choices(range(6), k=2)], 8))

    def next_change(self):
        """Return a change and the state after it."""
        layer, state, seed = self.layer, self.history[-1], self.random.randrange(3)
        source, tensors, placement = copy.deepcopy(self.sources[seed]), self.tensors(seed), self.placement()
        source.rebalance(self.placement())
        saved, adapter = source.state_dict(), random_adapter(self.config, 2, seed=seed)
        damaged = saved | {"gates.router": saved["gates.router"].index_fill(1, torch.tensor(3), torch.nan)}
        dtype = torch.bfloat16 if state.dtype == torch.float32 else torch.float32
        changes = [
            (lambda: layer.load_weights(**tensors), {"weights": seed}),
            (lambda: layer.load_state_dict(saved), {"weights": seed}),
            (lambda: layer.rebalance(placement), {}),
            (lambda: layer.to(dtype), {"dtype": dtype}),
            (lambda: layer.add_adapter(adapter), {"adapter": seed})
            if state.adapter is None
            else (lambda: layer.remove_adapter(0), {"adapter": None}),
            (lambda: layer.load_weights(**tensors | {"shared_down": tensors["down"]}), None),
            (lambda: layer.load_state_dict(damaged), None),
            (lambda: layer.load_state_dict(saved | {"other": tensors["down"]}), None),
        ]
        change, effect = self.random.choice(changes)
        return change, None if effect is None else dataclasses.replace(state, **effect)

    def call(self):
        """Return the state that an output matches among those since the call began, or None if the call raised."""
        start, state = max(len(self.history) - 2, 0), self.history[-1]
        ids = None if state.adapter is None else self.ids
        try:
            y = self.layer(self.x.to(state.dtype), adapter_ids=ids)
        except (RuntimeError, TypeError, ValueError):
            return None
        states = [each for each in self.history[start:] if ids is None or each.adapter is not None]
        errors = {each: reference.relative_error(y, self.output(each, ids is not None)) for each in states}
        assert min(errors.values(), default=1) < 2e-2, errors
        return min(errors, key=errors.get)

    def output(self, state, is_adapted):
        key = state.weights, state.adapter if is_adapted else None
        if key not in self.expected:
            weights, x = self.sources[state.weights].read_weights(), self.x.float()
            adapters = {0: random_adapter(self.config, 2, seed=state.adapter)} if is_adapted else {}
            ids = self.ids if is_adapted else torch.full((5,), -1)
            logits = torch.nn.functional.linear(x, weights["router"], weights["router_bias"])
            self.expected[key] = mixed_reference(self.config, weights, adapters, x, logits, ids)
        return self.expected[key]

    def step(self):
        (change, after), before = self.next_change(), self.history[-1]
        if after is None:
            with pytest.raises((ValueError, RuntimeError)):
                change()
        else:
            self.history.append(after)
            error = self.random.choice([KeyboardInterrupt, torch.OutOfMemoryError])
            count = self.random.choice([-2, int(2 ** self.random.uniform(0, 10.5))])
            try:
                with Interrupting(count, error):
                    change()
            except error:
                self.recover(before, after)
        assert self.call() is not None

    def recover(self, before, after):
        """Find out which state an interrupted change left. A layer that refuses calls is loaded again."""
        has_adapter = bool(self.layer.adapters and self.layer.adapters.slots)
        adapter = next(each for each in (before.adapter, after.adapter) if each is not None) if has_adapter else None
        known = {"adapter": adapter, "dtype": self.layer.config.dtype}
        self.history += [dataclasses.replace(each, **known) for each in (before, after)]
        if self.layer.unloaded.names:
            with pytest.raises(RuntimeError, match="not loaded"):
                self.layer(self.x.to(self.layer.config.dtype))
            self.layer.load_weights(**self.tensors(after.weights))
        self.history.append(self.call())


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("config", [EVERY_OPTION, QUANTIZED], ids=["dense", "quantized"])
@pytest.mark.parametrize("seed", range(3))
def test_each_output_is_that_of_the_state_before_or_after_or_the_call_raises(config, seed):
    machine, done = Machine(config, seed), threading.Event()

    def keep_calling():
        return [machine.call() for _ in itertools.takewhile(lambda _: not done.wait(1e-3), itertools.count())]

    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(keep_calling)
        try:
            for _ in range(60):
                machine.step()
        finally:
            done.set()
    assert len(set(caller.result())) > 3


@pytest.mark.usefixtures("frequent_switches")
def test_a_call_beside_a_rebalance_waits_and_gives_the_same_output():
    layer, _, x = CPU.check(EVERY_OPTION, 9)
    want, placements = layer(x), itertools.cycle([mb.Placement([5, 4, 3, 2, 1, 0, 0, 1]), layer.placement])
    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(lambda: [layer(x) for _ in range(200)])
        while not calls.done():
            layer.rebalance(next(placements))
    for y in calls.result():
        assert_close(y, want)


@pytest.mark.usefixtures("frequent_switches")
def test_threads_that_add_adapters_get_different_slots():
    layer, adapter = CPU.layer(EVERY_OPTION)[0], random_adapter(EVERY_OPTION, 2)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(layer.add_adapter, [adapter] * 100)) == list(range(100))


@pytest.mark.gpu
def test_a_change_waits_for_other_streams_and_they_for_it():
    config = mb.MoEConfig(1024, 1024, 8, 2)
    layer, weights, x = Target("cuda", torch.device("cuda", 0)).check(config, 64)
    want, serving, loading = layer(x), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for sign in (-1, 1, -1):
        down = sign * weights["down"]
        torch.cuda.synchronize()
        with torch.cuda.stream(serving):
            torch.cuda._sleep(10**8)
            before = layer(x)
        with torch.cuda.stream(loading):
            layer.load_weights(down=down)
        after = layer(x)
        torch.cuda.synchronize()
        assert torch.equal(before, -sign * want)
        assert torch.equal(after, sign * want)


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ("w4a16", mb.Quantization("w4a16", zero_points=True)),
        ("w4a16", mb.Quantization("w4a16", group_index=True)),
        ("w8a8-fp8", mb.Quantization("w8a8-fp8", static_activations=True)),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("is_nested", [True, False])
def test_a_state_dict_with_other_options_changes_nothing(own, other, strict, is_nested):
    layer, _, x = CPU.check(dataclasses.replace(EVERY_OPTION, quantization=own), 5)
    config = dataclasses.replace(EVERY_OPTION, quantization=other)
    source, want = CPU.layer(config, random_tensors(config, CPU.device, 1))[0], layer(x)
    wrap = torch.nn.Sequential if is_nested else lambda module: module
    with pytest.raises((ValueError, RuntimeError), match="nexpected"):
        wrap(layer).load_state_dict(wrap(source).state_dict(), strict)
    assert torch.equal(layer(x), want)


def damaged(tensor):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = 255 if tensor.dtype == torch.uint8 else torch.nan
    return tensor


@pytest.mark.parametrize(
    "quantization", [None, "w4a16", "mxfp4", "nvfp4", mb.Quantization("w8a8-fp8", static_activations=True)]
)
def test_one_bad_value_is_refused_by_name(quantization):
    layer, weights, x = CPU.check(dataclasses.replace(EVERY_OPTION, quantization=quantization), 5)
    want, state = layer(x), copy.deepcopy(layer.state_dict())
    for key, tensor in state.items():
        if (tensor.is_floating_point() or key.endswith("_scale")) and tensor.numel() > 1:
            with pytest.raises(ValueError, match=f"^{key} holds"):
                layer.load_state_dict(state | {key: damaged(tensor)})
    for name, tensor in weights.items():
        with pytest.raises(ValueError, match=f"^{name} holds") if tensor.numel() > 1 else contextlib.nullcontext():
            layer.load_weights(**{name: damaged(tensor) if tensor.numel() > 1 else tensor})
    assert torch.equal(layer(x), want)


def test_a_weight_that_the_dtype_cannot_hold_is_refused():
    layer, weights = CPU.layer(dataclasses.replace(EVERY_OPTION, dtype=torch.float16))
    with pytest.raises(ValueError, match=r"down ranges from .* which torch.float16 cannot represent"):
        layer.load_weights(down=1e6 * weights["down"].float())


def test_a_tensor_that_was_never_loaded_opens_as_not_loaded_by_either_way():
    layer, _, x = CPU.check(EVERY_OPTION, 5)
    layer.load_weights(router=mb.MoELayer(EVERY_OPTION, "cpu").state_dict()["gates.router"])
    copied = mb.MoELayer(EVERY_OPTION, "cpu")
    copied.load_state_dict(layer.state_dict())
    for each in (layer, copied):
        with pytest.raises(RuntimeError, match=r"^router not loaded"):
            each(x)


def test_an_interrupted_load_keeps_the_adapters_if_no_expert_moves():
    layer, _ = CPU.layer(config := mb.MoEConfig(16, 8, 4, 2, dtype=torch.float32))
    slot, saved = layer.add_adapter(random_adapter(config, 2)), copy.deepcopy(layer.state_dict())
    x, ids = torch.randn(3, 16), torch.full((3,), slot)
    want = layer(x, adapter_ids=ids)
    for count in itertools.count():
        with contextlib.suppress(KeyboardInterrupt), Interrupting(count, KeyboardInterrupt):
            layer.load_state_dict(saved)
            break
        layer.load_state_dict(saved)
        assert torch.equal(layer(x, adapter_ids=ids), want), count
    assert count > 10
