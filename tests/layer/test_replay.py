"""Recording routes and replaying them."""

import pytest
import torch

import moe_backends as mb
from tests.support.cases import Target, assert_close, column
from tests.support.models import logits, small_model


def accelerated(family):
    model = small_model(family)
    mb.accelerate(model)
    return model


@pytest.mark.parametrize("family", ["deepseek_v3", "longcat_flash", "phimoe"])
def test_replayed_routes_override_a_changed_router(family):
    model = accelerated(family)
    want = logits(model)
    with mb.record_routes(model) as routes:
        assert torch.equal(logits(model), want)
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate.weight", "classifier.weight", "router.weight")):
            tensor.neg_()
    assert not torch.allclose(logits(model), want)
    with mb.replay_routes(model, routes):
        assert torch.equal(logits(model), want)


def test_ids_are_logical_and_survive_a_rebalance(target):
    layer, _, x = target.probe(2, num_redundant_experts=2, top_k=1)
    layer.rebalance(mb.Placement([3, 3, 2, 1, 0, 0]))
    with mb.record_routes(layer) as routes:
        layer(x, target.tensor([[9.0, 0, 0, 0], [0, 0, 9, 0]]))
    assert [call.ids.tolist() for call in routes[""]] == [[[0], [2]]]
    layer.rebalance(mb.Placement([0, 1, 2, 3, 1, 1]))
    with mb.replay_routes(layer, routes):
        assert column(layer(x)) == pytest.approx([1, 3])


def test_the_ids_of_a_generation_train_the_router_in_one_pass():
    model, prompts = accelerated("deepseek_v3"), torch.tensor([[5, 6, 7], [8, 9, 10]])
    with mb.record_routes(model) as routes:
        tokens = model.generate(prompts, min_new_tokens=3, max_new_tokens=3, do_sample=False)[:, :-1]
    ids = {name: torch.cat([call.ids for call in calls], 1) for name, calls in routes.items()}
    router, want = model.model.layers[1].mlp.layer.router, model(tokens).logits
    router.selection_bias.neg_()
    with mb.replay_routes(model, ids):
        got = model(tokens).logits
    assert_close(got, want, 1e-4)
    assert torch.autograd.grad(got.square().sum(), router.router)[0].any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_replayed_routes_or_raises(reentrant):
    model, tokens = accelerated("qwen3_moe").train(), torch.randint(64, (1, 6))
    router = model.model.layers[1].mlp.layer.router

    def loss():
        model.zero_grad()
        return model(tokens, labels=tokens, use_cache=False).loss

    with mb.record_routes(model) as routes:
        loss()
    ids = {name: (calls[0].ids + 1) % 16 for name, calls in routes.items()}
    with mb.replay_routes(model, ids):
        loss().backward()
    want = router.router.grad
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with mb.record_routes(model) as routes:
        loss().backward()
    assert {len(calls) for calls in routes.values()} == {1}
    with mb.replay_routes(model, {name: [each] for name, each in ids.items()}):
        loss().backward()
    assert_close(router.router.grad, want)
    with (
        pytest.raises(RuntimeError, match="one call in each"),
        mb.replay_routes(model, {n: [i, i] for n, i in ids.items()}),
    ):
        loss().backward()
    with mb.replay_routes(model, ids):
        late = loss()
    with pytest.raises(RuntimeError, match="within the block"):
        late.backward()
    loss().backward()


def test_routes_that_do_not_fit_are_errors():
    layer, _, x = Target("portable", torch.device("cpu")).probe(2)
    good = mb.LogicalRoutes(torch.tensor([[0, 1], [2, 3]]), torch.ones(2, 2))
    for routes, message in [
        ({}, "no entry for layer ''"),
        ({"": good, "other": good}, "has no layer 'other'"),
        ({"": []}, "more calls than the 0"),
        ({"": good.ids[:1]}, r"shape \[1, 2\]"),
        ({"": good.ids + 1}, "outside 0 to 3"),
        ({"": good.weights}, "not a LogicalRoutes"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message), mb.replay_routes(layer, routes):
            layer(x)
    with pytest.raises(ValueError, match="replay its weights too"), mb.replay_routes(layer, {"": good.ids}):
        layer(x, routes=good)
    with pytest.raises(RuntimeError, match="already"), mb.record_routes(layer), mb.record_routes(layer):
        pass
    with pytest.warns(UserWarning, match="1 calls were not replayed"), mb.replay_routes(layer, {"": [good, good]}):
        layer(x)
    assert column(layer(x, routes=good)) == [3, 7]
    with pytest.raises(ValueError, match="accelerate on it first"), mb.record_routes(small_model("mixtral")):
        pass
