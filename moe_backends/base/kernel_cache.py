"""The on-disk cache of compiled kernels.

An entry is a binary preceded by its SHA-256. It is written by an atomic rename, and is recompiled if the checksum does
not match. There are no locks that a killed process could leave behind: processes that miss at the same time each
compile the same bytes.
"""

import hashlib
import warnings
from collections.abc import Callable

from moe_backends.base.storage import cache_folder, write_atomically

_DIGEST = hashlib.sha256().digest_size


def cached_binary(key: str, compile_binary: Callable[[], bytes]) -> bytes:
    """Return the binary that is stored under `key`, compiling it on a cache miss."""
    path = cache_folder() / "kernels" / f"{key}.bin"
    try:
        entry = path.read_bytes()
    except OSError:
        entry = b""
    if hashlib.sha256(entry[_DIGEST:]).digest() == entry[:_DIGEST]:
        return entry[_DIGEST:]
    compiled = compile_binary()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(compiled).digest() + compiled)
    except OSError as error:
        message = f"cannot keep compiled kernels in {path.parent} ({error.strerror}), so each process compiles its own"
        warnings.warn(message, stacklevel=1)
    return compiled
