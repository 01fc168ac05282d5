"""The one change that is made to transformers itself: `save_pretrained` refuses an accelerated model."""

import functools
from typing import Any

from transformers import PreTrainedModel

from moe_backends.integrations.transformers.accelerated import accelerated_blocks


def install() -> None:
    """Wrap `save_pretrained`, which has no callback. Other models pass straight through."""
    save = PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if any(block.removed for _, block in accelerated_blocks(model)):
            raise RuntimeError(
                "transformers could not load what an accelerated model saves; keep the original checkpoint, or save "
                "state_dict() and load it into a model that was accelerated with the same arguments"
            )
        return save(model, *arguments, **keywords)

    PreTrainedModel.save_pretrained = save_pretrained
