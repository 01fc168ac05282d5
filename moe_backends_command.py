"""The `moe-backends` entry point. It is outside the package so that it can run when `import torch` fails."""

import os
import sys

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def main() -> None:
    """Run the command. If a device extension breaks `import torch`, say so, and run `doctor` without extensions.

    torch imports every installed device extension and fails if one does, as torch_npu does without its driver.
    """
    try:
        import torch  # noqa: F401
    except RuntimeError as error:
        if _AUTOLOAD not in str(error) or os.environ.get(_AUTOLOAD) == "0":
            raise
        print(f"error: torch cannot be imported: {error} ({error.__cause__})", file=sys.stderr, flush=True)
        if sys.argv[1:2] != ["doctor"]:
            sys.exit("Run `moe-backends doctor` to see how to fix this.")
        import subprocess

        subprocess.run(
            [sys.executable, "-P", "-m", "moe_backends.cli", *sys.argv[1:]], env=os.environ | {_AUTOLOAD: "0"}
        )
        sys.exit(1)
    from moe_backends.cli.app import main as run

    run()
