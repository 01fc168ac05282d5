"""Running Python in a subprocess."""

import functools
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor


def python(*arguments, path=None, cwd=None, check=True, timeout=900, **variables):
    """Run Python with these arguments. `path` goes first on PYTHONPATH, and a variable set to None is removed."""
    if path is not None:
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(path), os.environ.get("PYTHONPATH")]))
    environment = {name: value for name, value in (os.environ | variables).items() if value is not None}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment,
        cwd=cwd,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def without_interpreter(function, *arguments):
    """Call a function in a process in which Triton compiles. It cannot once it has been imported to interpret.

    The process is kept for later calls, because starting it takes as long as compiling ten kernels.
    """
    try:
        return _compiling_process().submit(function, *arguments).result()
    except BrokenProcessPool:  # a compiler crashed, which should fail only this test
        _compiling_process.cache_clear()
        raise


@functools.cache
def _compiling_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _leave_interpreter)


def _leave_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


def torchrun(ranks, *arguments, **variables):
    options = "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks
    return python("-m", "torch.distributed.run", *options, *arguments, **variables)
