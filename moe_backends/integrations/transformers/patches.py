"""The changes that are made to other libraries, where they have no callback. Other models pass straight through."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import transformers

from moe_backends.base.storage import user_path
from moe_backends.integrations.transformers import saving, trained_folder
from moe_backends.integrations.transformers.accelerated import accelerated_blocks
from moe_backends.integrations.transformers.adapter_guard import remove_duplicates
from moe_backends.integrations.transformers.trainable import deselected, trained_blocks

_Method = Callable[..., Any]


def install() -> None:
    """Make `save_pretrained` hand an accelerated model to `saving`."""
    _wrap(transformers.PreTrainedModel, "save_pretrained", _save_model)


@functools.cache
def install_for_training() -> None:
    """Make Trainer and PEFT treat a trainable adapter as they treat PEFT's own. Both are slow to import."""
    if importlib.util.find_spec("accelerate"):
        _wrap(transformers.Trainer, "_load_from_checkpoint", _resume)
        _wrap(transformers.Trainer, "_load_best_model", _load_best)
        _wrap(transformers.Trainer, "_issue_warnings_after_load", _warn_of_other_keys)
    if importlib.util.find_spec("peft"):
        peft = importlib.import_module("peft")
        _wrap(peft.tuners.tuners_utils.BaseTuner, "inject_adapter", _inject)
        _wrap(peft.PeftModel, "save_pretrained", _save_peft_model)
        _wrap(peft.PeftModel, "load_adapter", _load_peft_adapter)
        _wrap(peft.PeftModel, "disable_adapter", _disable)


def _wrap(owner: type, name: str, replacement: _Method) -> None:
    """Replace a method by a function that takes the old method first."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return replacement(stock, *arguments, **keywords)

    setattr(owner, name, method)


def _bound(method: _Method, *arguments: Any, **keywords: Any) -> dict[str, Any]:
    """Return all the arguments of a call but `self`, by name."""
    bound = inspect.signature(method).bind(None, *arguments, **keywords)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def _save_model(stock: _Method, self: Any, *arguments: Any, **keywords: Any) -> Any:
    if not any(accelerated_blocks(self)):
        return stock(self, *arguments, **keywords)
    return saving.save_pretrained(self, stock, _bound(stock, *arguments, **keywords))


def _save_peft_model(stock: _Method, self: Any, *arguments: Any, **keywords: Any) -> Any:
    """PEFT saves only the tensors of its own layers."""
    options = _bound(stock, *arguments, **keywords)
    adapter = trained_folder.gather(self, keywords.get("state_dict"), options["is_main_process"])
    result = stock(self, *arguments, **keywords)
    trained_folder.write(adapter, user_path(options["save_directory"]))
    return result


def _load_peft_adapter(stock: _Method, self: Any, *arguments: Any, **keywords: Any) -> Any:
    result = stock(self, *arguments, **keywords)
    if trained_blocks(self):
        remove_duplicates(self)
    return result


def _inject(stock: _Method, self: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
    """PEFT freezes every parameter that is not its own."""
    factors = [each for trained in trained_blocks(model) for each in trained.adapter.parameters() if each.requires_grad]
    try:
        return stock(self, model, *arguments, **keywords)
    finally:
        for factor in factors:
            factor.requires_grad_()


@contextlib.contextmanager
def _disable(stock: _Method, self: Any) -> Iterator[None]:
    """DPO and its relatives get the reference model's logits this way."""
    with stock(self), deselected(self):
        yield


def _resume(stock: _Method, self: Any, resume_from_checkpoint: str, *arguments: Any, **keywords: Any) -> Any:
    _restore(self, resume_from_checkpoint)
    return stock(self, resume_from_checkpoint, *arguments, **keywords)


def _load_best(stock: _Method, self: Any) -> Any:
    _restore(self, self.state.best_model_checkpoint)
    return stock(self)


def _restore(trainer: Any, folder: str) -> None:
    """DeepSpeed restores every trainable parameter by itself, and so does FSDP unless it saves only PEFT's."""
    is_peft = transformers.trainer._is_peft_model(trainer.model)
    if trained_blocks(trainer.model) and not (
        trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not is_peft)
    ):
        trained_folder.restore(trainer.model, folder)


def _warn_of_other_keys(stock: _Method, self: Any, load_result: Any) -> Any:
    """The factors are not in the checkpoint's own files, so they would be reported as missing."""
    missing = [key for key in load_result.missing_keys if ".adapters.trainable." not in key]
    return stock(self, type(load_result)(missing, load_result.unexpected_keys))
