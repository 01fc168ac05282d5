"""The one change that is made to transformers itself: `save_pretrained` hands an accelerated model to `saving`."""

import functools
import inspect
from typing import Any

from transformers import PreTrainedModel

from moe_backends.integrations.transformers import saving
from moe_backends.integrations.transformers.accelerated import accelerated_blocks


def install() -> None:
    """Wrap `save_pretrained`, which has no callback. Other models pass straight through."""
    save = PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not any(accelerated_blocks(self)):
            return save(self, *arguments, **keywords)
        bound = inspect.signature(save).bind(self, *arguments, **keywords)
        bound.apply_defaults()
        return saving.save_pretrained(bound.arguments.pop("self"), save, bound.arguments)

    PreTrainedModel.save_pretrained = save_pretrained
