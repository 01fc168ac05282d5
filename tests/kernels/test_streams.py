"""The order of launches and waits around the shared expert's auxiliary stream, on mock streams."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

import moe_backends as mb
from moe_backends import chunks
from moe_backends.kernels import experts
from moe_backends.kernels.launch import streams
from moe_backends.kernels.launch.launcher import Launcher

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/layer/test_graphs.py has real streams")
CONFIG = mb.MoEConfig(32, 16, 4, 2, shared_intermediate_size=16, dtype=torch.float32)
FORK, JOIN = "aux waits for main", "main waits for aux"


@dataclass
class Stream:
    name: str
    events: list

    def wait_stream(self, other):
        self.events.append(f"{self.name} waits for {other.name}")


@pytest.fixture
def events(monkeypatch):
    events, launch = [], Launcher.__call__
    current = [Stream("main", events)]

    @contextlib.contextmanager
    def on(stream):
        current.append(stream)
        try:
            yield
        finally:
            current.pop()

    def logged(launcher, *arguments):
        events.append(f"{launcher._kernel.fn.__name__} on {current[-1].name}")
        launch(launcher, *arguments)

    monkeypatch.setattr(torch.cuda, "current_stream", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(streams, "_aux_stream_for", lambda main: Stream("aux", events))
    monkeypatch.setattr(experts, "is_captured", lambda x: True)
    monkeypatch.setattr(Launcher, "__call__", logged)
    return events


@pytest.mark.parametrize(("tokens", "chunk", "reader"), [(1, 9, "_down"), (9, 9, "_combine"), (9, 5, "_combine")])
def test_the_aux_stream_joins_just_before_its_output_is_read(kernels, events, monkeypatch, tokens, chunk, reader):
    monkeypatch.setattr(chunks, "MAX_TOKENS", chunk)
    kernels.check(CONFIG, tokens)
    assert events[0] == events[-1] == FORK
    assert events.index(f"{reader} on aux") < events.index(JOIN) == events.index(f"{reader} on main") - 1


@pytest.mark.parametrize("submodule", ["experts", "shared"])
def test_an_error_joins_the_aux_stream(kernels, events, submodule):
    layer, _ = kernels.layer(CONFIG)
    del getattr(layer, submodule).down
    with pytest.raises(KeyError, match="down"):
        layer(kernels.randn(1, 32))
    assert events[-1] == JOIN
