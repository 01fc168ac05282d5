"""These tests need vLLM, which `make test-vllm` installs in an environment of its own."""

import importlib.util
import logging
import os
from unittest import mock

import pytest

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
elif os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
    collect_ignore_glob = ["test_[!g]*.py"]  # only test_gpu.py runs on another platform
else:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    from tests.integrations.vllm.engine import process_groups

    with process_groups(tmp_path_factory.mktemp("ranks") / "store"):
        yield


@pytest.fixture
def stock_vllm(monkeypatch):
    """Start with the plugin off, and undo whatever it changes in vLLM after the test."""
    from vllm import envs, plugins
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.model_loader import utils

    monkeypatch.delenv("MOE_BACKENDS_VLLM", raising=False)
    monkeypatch.setattr(plugins, "plugins_loaded", False)
    wrapped = {
        utils: "record_metadata_for_reloading",
        RoutedExperts: "_get_quant_method",
        MoERunner: "_apply_quant_method",
    }
    for owner, name in wrapped.items():
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr("moe_backends.integrations.vllm.report.logged", set())
    with mock.patch.dict(op_registry_oot), mock.patch.dict(envs.environment_variables):
        yield


@pytest.fixture
def plugin(stock_vllm, monkeypatch):
    """Enable the plugin as a user would, and let vLLM find it through the entry point."""
    from vllm.plugins import load_general_plugins

    monkeypatch.setenv("MOE_BACKENDS_VLLM", "1")
    load_general_plugins()


@pytest.fixture
def log():
    """Yield the plugin's lines that reach vLLM's own logger, each prefixed with its level."""
    lines = []

    class Lines(logging.Handler):
        def emit(self, record):
            if record.name == "vllm.moe_backends":
                lines.append(f"{record.levelname} {record.getMessage()}")

    from vllm.config import LoggingConfig
    from vllm.logger import configure_logging

    configure_logging(LoggingConfig())
    handler = Lines()
    logging.getLogger("vllm").addHandler(handler)
    yield lines
    logging.getLogger("vllm").removeHandler(handler)
