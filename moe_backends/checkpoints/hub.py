"""A model on the Hugging Face hub, or in its cache."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from moe_backends.base.checks import check_type
from moe_backends.base.storage import user_path

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class AbsentError(FileNotFoundError):
    """The model is known to have no such file."""


class NotCachedError(FileNotFoundError):
    """The file is not in the cache and the hub was not reached, so the model may or may not have it."""


@dataclass(frozen=True)
class HubOptions:
    """The arguments of transformers' `from_pretrained` that say how to use the hub. They do not affect a folder."""

    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False

    def __post_init__(self) -> None:
        check_type("local_files_only", self.local_files_only, bool)
        if self.revision is not None:
            check_type("revision", self.revision, str)


class HubModel:
    """One commit of a repository.

    The first file that is found resolves the revision, and later files come from that commit even if the branch moves.
    """

    def __init__(self, name: str, options: HubOptions) -> None:
        self.name, self._options = name, options
        self._cache = None if options.cache_dir is None else str(user_path(options.cache_dir))
        self._snapshot: Path | None = None

    def __str__(self) -> str:
        return self.name

    @staticmethod
    def is_id(name: object) -> bool:
        return isinstance(name, str) and _HUB_ID.fullmatch(name) is not None

    @property
    def revision(self) -> str | None:
        """The commit's hash once a file has been found, and until then the revision that was asked for."""
        return self._options.revision if self._snapshot is None else self._snapshot.name

    def find(self, file: str) -> Path:
        """Return the file's path in the cache, after downloading it if necessary."""
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        options = self._options
        try:
            path = huggingface_hub.hf_hub_download(
                self.name, file, revision=self.revision, token=options.token,
                cache_dir=self._cache, local_files_only=options.local_files_only,
            )  # fmt: skip
        except Exception as error:  # huggingface_hub's errors have no common base class, and vary between releases
            kind, cause = FileNotFoundError, (str(error).strip().splitlines() or [type(error).__name__])[0]
            if isinstance(error, LocalEntryNotFoundError) and not self._is_recorded_absent(file):
                kind, cause = NotCachedError, f"it is not in the cache, and the hub was not reached. {cause}"
            elif isinstance(error, EntryNotFoundError):
                kind, cause = AbsentError, "the repository has no such file"
            raise kind(f"there is no folder {self.name}, and the hub gave no {file} for it: {cause}") from error
        self._snapshot = self._snapshot or Path(path).parents[file.count("/")]
        return Path(path)

    def listed_files(self) -> list[str] | None:
        """Return the names of the repository's files, or None if the hub does not give them."""
        import huggingface_hub

        if self._options.local_files_only:
            return None
        try:
            return huggingface_hub.list_repo_files(self.name, revision=self.revision, token=self._options.token)
        except Exception:
            return None

    def _is_recorded_absent(self, file: str) -> bool:
        """Return whether the cache remembers that the hub had no such file at this commit."""
        import huggingface_hub

        record = huggingface_hub.try_to_load_from_cache(self.name, file, self._cache, self.revision)
        return record is huggingface_hub._CACHED_NO_EXIST
