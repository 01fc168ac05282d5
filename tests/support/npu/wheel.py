"""The schemas and meta functions of torch_npu, read from its wheel.

The wheel is never installed: without CANN, an installed torch_npu breaks `import torch`.
"""

import ast
import builtins
import functools
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

from tests.support.npu.rules import DTYPE_CODES

VERSION, CANN = "2.14.0", "9.1.0"
_PLATFORM = "manylinux_2_28_x86_64"
_SHA256 = "7736f7d82cf9f16c7dfc4537f7e7c638153da760273a193455e70857f912189e"


@functools.cache
def _wheel():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moe_backends"
    path = cache / f"torch_npu-{VERSION}-cp311-cp311-{_PLATFORM}.whl"
    if not (path.exists() and _is_pinned(path)):
        _download(path)
    return path


def _is_pinned(path):
    return hashlib.sha256(path.read_bytes()).hexdigest() == _SHA256


def _download(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    # Workers race, so each fills a folder of its own and moves the finished file into place.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:", "--dest", folder]
        command += ["--python-version", "3.11", "--platform", _PLATFORM, f"torch_npu=={VERSION}"]
        pip = subprocess.run(command, capture_output=True, text=True)
        if pip.returncode:
            raise OSError(f"pip could not fetch {path}:\n{pip.stderr}")
        (fetched,) = Path(folder).iterdir()
        if not _is_pinned(fetched):
            raise OSError(f"{fetched.name} does not have the SHA-256 {_SHA256}")
        fetched.replace(path)


def _read(name):
    with zipfile.ZipFile(_wheel()) as archive:
        return archive.read(f"torch_npu/{name}").decode()


def schemas():
    """Return the schema of each operator's default overload, by name."""
    listing = _read("csrc/aten/npu_native_functions_by_codegen.yaml")
    return {name: schema for schema, name in re.findall(r"^[- ] func: ((npu_\w+)\(.*)$", listing, re.MULTILINE)}


@functools.cache
def aten_kernels():
    """Return the torch operators that have an NPU kernel, as "name" or "name.overload". Others run on the CPU."""
    sections = re.split(r"^(\w+):.*$", _read("csrc/aten/npu_native_functions_by_codegen.yaml"), flags=re.MULTILINE)
    listed = "".join(text for name, text in zip(sections[1::2], sections[2::2], strict=True) if name != "custom")
    return frozenset(re.findall(r"^(?:- |  func: |- func: )([\w.]+)(?:$|\()", listed, re.MULTILINE))


def meta_functions(get_soc_version):
    """Return the vendor's meta function for each operator that has one, by name.

    Their module runs with mocked imports, so it registers nothing with torch and leaves sys.modules alone.
    """
    functions = {}

    def impl(library, name):
        return lambda function: functions.setdefault(name, function) if library == "npu" else function

    stand_ins = {
        "torch.library": SimpleNamespace(Library=lambda namespace, *_: namespace, impl=impl),
        "torch_npu": SimpleNamespace(**DTYPE_CODES),
        "torch_npu.npu._backends": SimpleNamespace(get_soc_version=get_soc_version),
        "torch_npu.npu.utils": SimpleNamespace(get_cann_version=lambda *_: CANN),
        "torch_npu.utils._error_code": SimpleNamespace(
            ErrCode=SimpleNamespace(PARAM="", TYPE="", VALUE="", NOT_SUPPORT=""), ops_error=str
        ),
    }

    def load(name, *arguments):
        return stand_ins.get(name) or builtins.__import__(name, *arguments)

    module = ast.parse(_read("op_plugin/meta/_meta_registrations.py"))
    # Its top-level calls would register operators in a global table of torch.fx.
    module.body = [statement for statement in module.body if not isinstance(statement, ast.Expr)]
    scope = {"__name__": "npu_meta", "__builtins__": {**vars(builtins), "__import__": load}}
    exec(compile(module, "<torch_npu's meta functions>", "exec"), scope)
    return functions
