"""Plugins and selection, through real entry points."""

import sys
import textwrap
import warnings

import pytest
import stevedore
import torch

import moe_backends as mb
from moe_backends.runtime import discovery
from tests.support.cases import Target
from tests.support.processes import python

CONFIG = mb.MoEConfig(16, 8, 4, 2, dtype=torch.float32)
CLAMPED = mb.MoEConfig(16, 8, 4, 2, dtype=torch.float32, activation="swiglu_oai")

# A backend with the required methods only, a layout of its own, and a short allow-list.
GOOD = """
    import torch
    from moe_backends.backend import Capabilities
    from moe_backends.portable.experts import PortableExperts

    class Transposed:
        def __init__(self, spec, device):
            self.dense = PortableExperts(spec, device)
        def allocate(self):
            return {name: tensor.mT.contiguous() for name, tensor in self.dense.allocate().items()}
        def load(self, weights, slot, expert):
            for name, tensor in expert.items():
                weights[name][slot] = tensor.T
        def run(self, weights, batch, routes):
            return self.dense.run({name: tensor.mT for name, tensor in weights.items()}, batch, routes)

    class Plugin:
        name, device_type, priority = "good", "cpu", 5
        def probe(self, device):
            return Capabilities(frozenset({"dtype=float32", "dtype=float16", "activation=silu"}), "a test")
        def refusals(self, spec, device):
            return ["hidden_size must be even"] if spec.hidden_size % 2 else []
        def build(self, spec, device):
            return Transposed(spec, device)
"""
BROKEN = {
    "raises": ("raise OSError('no driver')", "OSError: no driver"),
    "asserts": ("assert False, 'wrong ABI'", "AssertionError: wrong ABI"),
    "exits": ("raise SystemExit('bye')", "SystemExit: bye"),
    "stale": ("from moe_backends import gone", "ImportError"),
    "partial": ("class Plugin: name = 'partial'", "has no device_type"),
    "probing": (
        textwrap.dedent(GOOD).replace("good", "probing").replace("return Capabilities", "1 / 0 or Capabilities"),
        "ZeroDivisionError",
    ),
}


def write_plugins(folder, sources):
    (metadata := folder / "plugins-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1\n")
    lines = [f"{name} = plugin_{name}:Plugin" for name in sources]
    (metadata / "entry_points.txt").write_text("\n".join([f"[{discovery.GROUP}]", *lines]))
    for name, source in sources.items():
        (folder / f"plugin_{name}.py").write_text(textwrap.dedent(source))


@pytest.fixture
def install(tmp_path, monkeypatch):
    def forget():
        discovery.plugins.cache_clear()
        discovery._warn_once.cache_clear()
        stevedore.ExtensionManager.ENTRY_POINT_CACHE.clear()
        for name in [name for name in sys.modules if name.startswith("plugin_")]:
            del sys.modules[name]

    def install(**sources):
        write_plugins(tmp_path, sources)
        monkeypatch.syspath_prepend(tmp_path)
        forget()

    yield install
    forget()


def statuses(*arguments, **keywords):
    return {verdict.name: verdict.status for verdict in mb.explain(*arguments, **keywords).verdicts}


def test_a_host_gets_its_own_backend_with_no_arguments():
    want = "cuda" if torch.cuda.is_available() else "cpu"
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert mb.current_backend().name == mb.MoELayer(CONFIG).backend.name == mb.explain(CONFIG).chosen == want
    others = dict.fromkeys(["ascend", "cuda", "rocm"], "unavailable")
    assert statuses(CONFIG, "cpu") == others | {"cpu": "chosen", "portable": "usable"}


@pytest.mark.parametrize(
    ("name", "priority", "wins"), [("zeta", 1, True), ("good", 0, True), ("zeta", 0, False), ("good", -1, False)]
)
def test_a_plugin_beats_the_cpu_backend_if_it_beats_the_portable_one(install, name, priority, wins):
    install(**{name: GOOD.replace('"good", "cpu", 5', f'"{name}", "cpu", {priority}')})
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert mb.MoELayer(CONFIG, "cpu").backend.name == (name if wins else "cpu")


def test_a_plugin_that_is_named_cpu_takes_the_place_of_ours(install):
    install(cpu=GOOD.replace('"good"', '"cpu"'))
    assert mb.MoELayer(CONFIG, "cpu").backend.probe(torch.device("cpu")).summary == "a test"


def test_the_argument_beats_the_variable_which_beats_priority(install, monkeypatch):
    install(good=GOOD)
    assert mb.MoELayer(CONFIG, "cpu").backend.name == "good"
    monkeypatch.setenv("MOE_BACKEND", "portable")
    assert mb.MoELayer(CONFIG, "cpu").backend.name == mb.current_backend("cpu").name == "portable"
    assert "MOE_BACKEND asks for portable" in str(mb.explain(CONFIG, "cpu"))
    assert mb.MoELayer(CONFIG, "cpu", "good").backend.name == "good"


def test_a_requested_backend_never_falls_back(install, monkeypatch):
    install(good=GOOD)
    with pytest.raises(mb.BackendError, match="does not support activation=swiglu_oai"):
        mb.MoELayer(CLAMPED, "cpu", "good")
    with pytest.raises(mb.BackendError, match="hidden_size must be even"):
        mb.MoELayer(mb.MoEConfig(15, 8, 4, 2, dtype=torch.float32), "cpu", "good")
    monkeypatch.setenv("MOE_BACKEND", "cuda")
    with pytest.raises(mb.BackendError, match=r"MOE_BACKEND.*runs on cuda devices"):
        mb.MoELayer(CONFIG, "cpu")
    assert mb.explain(CONFIG, "cpu").chosen is None


def test_skipping_a_devices_own_backend_warns_once(install):
    install(good=GOOD)
    with pytest.warns(RuntimeWarning, match=r"not good.*activation=swiglu_oai") as caught:
        names = [mb.MoELayer(CLAMPED, "cpu").backend.name for _ in range(2)]
    assert (names, len(caught)) == (["cpu"] * 2, 1)
    assert statuses(CLAMPED, "cpu")["good"] == "refused"


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_plugin_is_reported_and_harms_no_other(install, name):
    source, cause = BROKEN[name]
    install(good=GOOD, **{name: source})
    with pytest.warns(RuntimeWarning, match=cause):
        assert mb.current_backend("cpu").name == "good"
    assert statuses(CONFIG, "cpu")[name] == "broken"
    with pytest.raises(mb.BackendError, match=cause):
        mb.MoELayer(CONFIG, "cpu", name)


def test_a_backend_with_a_layout_of_its_own(install):
    install(good=GOOD)
    layer, _, x = Target("good", torch.device("cpu")).check(CONFIG, 9)
    want = layer(x)
    layer.rebalance(mb.Placement([3, 1, 0, 2]))
    assert torch.equal(layer(x), want)
    with pytest.raises(mb.BackendError, match="cannot give gradients"):
        layer(x.clone().requires_grad_())
    with pytest.raises(mb.BackendError, match="layout of its own"):
        layer.half()
    with pytest.raises(mb.BackendError, match="borrowed"):
        mb.fused_experts(
            x, torch.ones(4, 16, 16), torch.ones(4, 16, 8), torch.zeros(9, 1).int(), x[:, :1], backend="good"
        )


@pytest.mark.parametrize("imports", ["plugin_good, moe_backends", "moe_backends, plugin_good"])
def test_either_import_order(tmp_path, imports):
    write_plugins(tmp_path, {"good": GOOD, "stale": "import a_package_that_is_gone"})
    script = f"import {imports}, moe_backends.reference; print(moe_backends.current_backend('cpu').name)"
    result = python("-c", script, path=tmp_path)
    assert result.stdout.split() == ["good"]
    assert "a_package_that_is_gone" in result.stderr


def test_listing_backends_leaves_the_process_free_to_fork():
    script = """
        import os, sys, torch
        started = []
        for name in ("is_available", "_lazy_init"):
            original = getattr(torch.cuda, name)
            setattr(torch.cuda, name, lambda original=original: started.append(1) or original())
        import moe_backends as mb
        name = mb.current_backend().name
        mb.explain(mb.MoEConfig(8, 8, 2, 1))
        assert not started and "transformers" not in sys.modules
        if os.fork() == 0:
            os._exit(int(torch.ones(1, device="cuda" if name == "cuda" else "cpu").item()) - 1)
        print(os.wait()[1])
    """
    assert python("-c", textwrap.dedent(script)).stdout.split() == ["0"]
