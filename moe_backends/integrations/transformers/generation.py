"""Reading a checkpoint's generation settings, from the file that transformers would use."""

import warnings
from collections.abc import Mapping
from typing import Any

import transformers

from moe_backends.base.checks import check_int, check_type
from moe_backends.base.storage import as_utf8, read_json
from moe_backends.checkpoints.files import Location, find_file, find_optional_file
from moe_backends.checkpoints.hub import NotCachedError

# transformers accepts any value for these, and fails only while generating.
_TOKEN_IDS = (
    "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id",
    "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens",
)  # fmt: skip
_COUNTS = (
    "max_new_tokens", "min_length", "min_new_tokens", "num_beams", "num_return_sequences", "top_k",
    "no_repeat_ngram_size",
)  # fmt: skip
_NUMBERS = (
    "temperature", "top_p", "min_p", "typical_p", "repetition_penalty", "length_penalty", "max_time", "max_length",
)  # fmt: skip
_FLAGS = ("do_sample", "use_cache")
_MAX_INT64 = 2**63 - 1


def read_generation_config(name: Location) -> Any:
    """Return the settings of generation_config.json, or of config.json if the model has no such file."""
    try:
        own = find_optional_file(name, "generation_config.json")
    except NotCachedError:
        own = None
        warnings.warn(f"the cache has no generation_config.json for {name}, so the defaults apply", stacklevel=5)
    path = own or find_file(name, "config.json")
    content = read_json(path)
    try:
        _check_values(content)
        if own is None:
            return transformers.GenerationConfig.from_model_config(content)
        with as_utf8(path.parent, [path.name]) as folder:
            return transformers.GenerationConfig.from_pretrained(folder)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path}: {error}") from error


def _check_values(content: Mapping[str, Any]) -> None:
    for key, value in content.items():
        if value is None:
            continue
        if key in _TOKEN_IDS:
            for token_id in value if isinstance(value, list) else [value]:
                check_int(key, token_id, -_MAX_INT64, _MAX_INT64)  # some models give -1 for none
        elif key in _COUNTS:
            check_int(key, value, -1, _MAX_INT64)
        elif key in _FLAGS and value not in (0, 1):
            check_type(key, value, bool)
        elif key in _NUMBERS and (type(value) not in (int, float) or not abs(value) < _MAX_INT64):
            raise ValueError(f"{key} must be a finite number, got {value!r}")
