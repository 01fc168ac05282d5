"""Where transformers would be silent: the hook asked for and never called, and an accelerated model being saved."""

import functools
import inspect
import warnings
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from moe_backends.integrations.transformers.activations import has_hook
from moe_backends.integrations.transformers.hook import NAME
from moe_backends.integrations.transformers.modules import Holder


def install() -> None:
    """There is no callback for these moments, so their methods are wrapped. Other models pass straight through."""
    post_init, switch, postprocess = (
        PreTrainedModel.post_init,
        PreTrainedModel.set_experts_implementation,
        HfQuantizer.postprocess_model,
    )

    @functools.wraps(post_init)
    def after_building(model: Any) -> None:
        post_init(model)
        if _asks(model.config._experts_implementation) and not _is_part_of_another(model):
            _check(model)

    @functools.wraps(switch)
    def after_switching(model: Any, experts_implementation: Any) -> None:
        switch(model, experts_implementation)
        if _asks(experts_implementation):
            _check(model)

    @functools.wraps(postprocess)
    def after_quantizing(quantizer: Any, model: Any, **keywords: Any) -> Any:
        result = postprocess(quantizer, model, **keywords)
        if _asks(model.config._experts_implementation):
            _check(model)
        return result

    save = PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def before_saving(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if any(isinstance(module, Holder) for module in model.modules()):
            raise RuntimeError(
                "transformers could not load what an accelerated model saves; keep the original checkpoint, or save "
                "state_dict() and load it into a model that is accelerated alike"
            )
        return save(model, *arguments, **keywords)

    PreTrainedModel.save_pretrained = before_saving
    PreTrainedModel.post_init, PreTrainedModel.set_experts_implementation = after_building, after_switching
    HfQuantizer.postprocess_model = after_quantizing


def _asks(implementation: object) -> bool:
    return NAME in (implementation.values() if isinstance(implementation, dict) else [implementation])


def _is_part_of_another(model: Any) -> bool:
    """A vision tower, say, is given its owner's setting."""
    frames = (info.frame for info in inspect.stack(0) if info.function == "__init__")
    return any(
        isinstance(owner := frame.f_locals.get("self"), PreTrainedModel) and owner is not model for frame in frames
    )


def _check(model: Any) -> None:
    if not any(map(has_hook, model.modules())):
        warnings.warn(
            f'experts_implementation="{NAME}" does nothing for this {type(model).__name__}, which has no experts that '
            "use the hook. If it has others, try moe_backends.accelerate, or load_model if it is quantized",
            RuntimeWarning,
            stacklevel=3,
        )
