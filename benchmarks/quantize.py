"""The peak memory and the time of `moe-backends quantize` on Granite. It needs Linux.

python -m benchmarks.quantize OUT [FORMAT]
"""

import argparse
import importlib
import time
from pathlib import Path

from benchmarks.granite import MODEL
from moe_backends_command import app

_IMPORTS = ("moe_backends.cli.quantize", "moe_backends.integrations.transformers.quantizing")


def status(field: str) -> int:
    """Return a memory figure of this process in bytes. VmRSS and its peak, VmHWM, include mapped files."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("format", nargs="?", default="w4a16")
    arguments = parser.parse_args()
    for name in _IMPORTS:
        importlib.import_module(name)
    imported, start = status("VmRSS"), time.perf_counter()
    app(
        ["quantize", MODEL, arguments.out, "--quantization", arguments.format, "--device", "cpu"], standalone_mode=False
    )
    peak, seconds = status("VmHWM"), time.perf_counter() - start
    print(f"imports {imported / 1e6:.0f} MB, peak {(peak - imported) / 1e6:.0f} MB beyond them, {seconds:.0f} s")


if __name__ == "__main__":
    main()
