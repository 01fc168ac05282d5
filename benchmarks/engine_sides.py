"""Two vLLM engines for each case of a benchmark, stock and with the plugin, each in a process of its own."""

import argparse
import contextlib
import faulthandler
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from benchmarks.turns import taking_turns

Start = Callable[[argparse.Namespace, str], object]
_started: list[Any] = []  # in a side's process, what `Start` returned


class Side:
    """A process that keeps what `start` returns, and calls its methods on request. Its output goes to `log`."""

    def __init__(self, case: str, has_plugin: bool, logs: Path) -> None:
        self.case, self.has_plugin = case, has_plugin
        self.name = f"{case}-{'plugin' if has_plugin else 'stock'}"
        self.log = logs / f"{self.name}.log"
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(_prepare, self.log, has_plugin)

    def start(self, start: Start, arguments: argparse.Namespace) -> Future[float]:
        return self._pool.submit(_start, start, arguments, self.case)

    def call(self, method: str, *arguments: object) -> Any:
        return self._pool.submit(_call, method, *arguments).result()

    def stop(self) -> None:
        """Kill the process, since vLLM's own exit takes seconds and can hang."""
        for child in multiprocessing.active_children():
            if self._pid.exception() is None and child.pid == self._pid.result():
                child.kill()
        self._pool.shutdown()


def _prepare(log: Path, has_plugin: bool) -> int:
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.environ["MOE_BACKENDS_VLLM"] = str(int(has_plugin))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    return os.getpid()


def _exit_with_parent() -> None:
    """An engine that outlived a killed benchmark would keep its GPU memory."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _start(start: Start, arguments: argparse.Namespace, case: str) -> float:
    began = time.perf_counter()
    faulthandler.dump_traceback_later(arguments.start_limit, exit=True)
    try:
        _started.append(start(arguments, case))
    finally:
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
    return time.perf_counter() - began


def _call(method: str, *arguments: object) -> Any:
    return getattr(_started[0], method)(*arguments)


@contextlib.contextmanager
def both_sides(start: Start, cases: Sequence[str], arguments: argparse.Namespace) -> Iterator[dict[str, list[Side]]]:
    """Start all sides at once, and yield [stock, plugin] for each case in which both started.

    Inside the block no process is starting or exiting, so neither takes host or GPU time from one that is being timed.
    """
    logs = arguments.logs or Path(tempfile.mkdtemp(prefix="moe-backends-engine-"))
    logs.mkdir(parents=True, exist_ok=True)
    print(f"The engines log to {logs}.", flush=True)
    with taking_turns(arguments.start_limit + 60) as wait_for_turn, contextlib.ExitStack() as stops:
        pairs = {case: [Side(case, has_plugin, logs) for has_plugin in (False, True)] for case in cases}
        starts = {side.start(start, arguments): side for pair in pairs.values() for side in pair}
        for side in starts.values():
            stops.callback(side.stop)
        for future in as_completed(starts):
            if (side := starts[future]).case in pairs and not _report_start(side, future):
                for each in pairs.pop(side.case):  # so that nothing waits for the other one
                    each.stop()
        if pairs:
            wait_for_turn()
        yield pairs


def _report_start(side: Side, future: Future[float]) -> bool:
    """Print how a side's start went, and return whether it can be measured."""
    error, log = future.exception(), side.log.read_text(errors="replace") if side.log.exists() else ""
    if error is not None:
        print(f"{side.name} failed:", *log.splitlines()[-40:], error.__cause__ or error, sep="\n", flush=True)
        return False
    notes = [line for line in log.splitlines() if "moe_backends " in line or "MoE backend" in line]
    print(f"{side.name} started in {future.result():.0f} s:", *notes, sep="\n", flush=True)
    if side.has_plugin and not re.search(r"moe_backends takes (\d+) of \1 MoE layers", log):
        print(f"{side.name} failed: the plugin did not take every layer.", flush=True)
        return False
    return True


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--any-release", action="store_true", help="let the plugin run in a vLLM that it does not know")
    parser.add_argument("--triton-attention", action="store_true", help="for a vLLM installed without FlashAttention")
    parser.add_argument("--start-limit", type=float, default=1800, help="the seconds that an engine has to start")
    parser.add_argument("--logs", type=Path, help="the folder for the engines' logs; by default, a temporary one")


def import_vllm(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """Return the vllm module, set up to run in this process, and the options of `LLM` that `arguments` ask for."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_USE_FLASHINFER_SAMPLER="0")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    options: dict[str, Any] = {"enable_prefix_caching": False, "distributed_executor_backend": "uni"}
    if arguments.triton_attention:
        for name in ("vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"):
            sys.modules[name] = MagicMock()
        options["attention_config"] = {"backend": "TRITON_ATTN"}
    import vllm

    if arguments.any_release:
        from moe_backends.integrations import vllm as plugin

        plugin.RELEASE = ".".join(vllm.__version__.split(".")[:2])
    return vllm, options
