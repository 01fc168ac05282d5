"""Importing this lets SGLang run on a CPU without its compiled packages, of which PyPI has only CUDA builds."""

import importlib.abc
import importlib.machinery
import os
import sys
from unittest.mock import MagicMock

import transformers

MISSING = {"sgl_kernel", "torchvision", "IPython", "gguf", "jsonschema", "referencing"}


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in MISSING else None

    def create_module(self, spec):
        return MagicMock(name=spec.name)

    def exec_module(self, module):
        pass


os.environ |= {
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
}
transformers.utils.is_torchvision_available()  # which caches the true answer
for _name in ("configs.utils", "multimodal.exact_gpu_image_preprocess"):  # they run image code as they are imported
    sys.modules[f"sglang.srt.{_name}"] = MagicMock()
sys.modules["vllm"] = None  # SGLang would import vLLM's kernels
sys.meta_path.insert(0, StandIns())
