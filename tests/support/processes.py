"""Running Python in a subprocess."""

import os
import subprocess
import sys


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


def torchrun(ranks, *arguments, **variables):
    options = "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks
    return python("-m", "torch.distributed.run", *options, *arguments, **variables)
