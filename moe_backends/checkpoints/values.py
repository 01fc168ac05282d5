"""Refusing the values in a config.json that no model can have. Every entry point runs these checks.

A valid setting that a `MoEConfig` cannot express is not refused here, because transformers may still run it.
"""

from collections.abc import Mapping
from typing import Any

from moe_backends.base.checks import check_int, check_positive, check_type
from moe_backends.base.limits import MAX_LAYERS, MAX_WIDTH
from moe_backends.checkpoints import keys as key_names
from moe_backends.checkpoints.families import Family
from moe_backends.checkpoints.keys import ConfigKeys
from moe_backends.config import MAX_EXPERTS

# Each setting's aliases and its range. Dense models may give 0 for the settings of experts.
_RANGES = (
    (("hidden_size",), 1, MAX_WIDTH),
    (("intermediate_size", *key_names.WIDTH, *key_names.SHARED_WIDTH, *key_names.LATENT), 0, MAX_WIDTH),
    ((*key_names.EXPERTS, *key_names.TOP_K, *key_names.SHARED_COUNT, "zero_expert_num"), 0, MAX_EXPERTS),
)


def check_layer_counts(section: Mapping[str, Any], prefix: str = "") -> None:
    """Check every part of the model, since transformers builds a vision tower's layers too."""
    for key, value in section.items():
        if key.endswith("_config") and isinstance(value, dict):
            check_layer_counts(value, f"{prefix}{key}.")
        elif key in (*key_names.LAYERS, "depth") and value is not None:
            for count in value if isinstance(value, list) else [value]:
                check_int(prefix + key, count, 0, MAX_LAYERS)


def check_sizes(keys: ConfigKeys) -> None:
    for aliases, minimum, maximum in _RANGES:
        for key, value in keys.each(aliases):
            check_int(key, value, minimum, maximum)


def check_routing(keys: ConfigKeys, family: Family) -> None:
    """Raise if the model's own router would fail, give NaN, or take a text such as "false" for true."""
    experts = keys.get(key_names.EXPERTS, None, check_int, 1)
    columns = experts and experts + keys.get(("zero_expert_num",), 0)
    keys.get(key_names.TOP_K, None, check_int, 1, columns)
    for key, value in keys.each(key_names.SCALE):
        check_positive(key, value)
    for key, value in keys.each((*key_names.RENORMALIZE, *key_names.SELECTION_BIAS)):
        check_type(key, value, bool)
    if experts and "num_groups" in family.reads.split() and family.is_grouped(keys.get(("topk_method",), None)):
        groups = keys.get(key_names.GROUPS, 1, check_int, 1)
        if experts % groups:
            raise ValueError(f"{keys.first_present(key_names.GROUPS)}={groups} does not divide the {experts} experts")
        if groups > 1:
            keys.get(("topk_group",), None, check_int, 1, groups)
