"""Importing this package lets transformers take `experts_implementation="moe_backends"`."""

from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from moe_backends.integrations.transformers import patches
from moe_backends.integrations.transformers.hook import NAME, experts_forward

__all__ = ["NAME", "experts_forward"]

ExpertsInterface.register(NAME, experts_forward)
FP8ExpertsInterface.register(NAME, experts_forward)  # FP8 experts then run their stock code, with a warning
patches.install()
