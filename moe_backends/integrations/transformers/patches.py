"""The changes that are made to other libraries, where they have no callback. Other models pass straight through."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from moe_backends.base.patching import Method, wrap_method
from moe_backends.base.storage import user_path
from moe_backends.integrations.transformers import fingerprints, saving, trained_folder
from moe_backends.integrations.transformers.accelerated import accelerated_blocks
from moe_backends.integrations.transformers.adapter_guard import remove_duplicates
from moe_backends.integrations.transformers.imports import when_imported
from moe_backends.integrations.transformers.trainable import deselected, set_enabled, trained_blocks


def install() -> None:
    """Make `save_pretrained` hand an accelerated model to `saving`, and loaders notice a trained adapter's subfolder.

    Trainer and PEFT are slow to import, so each is changed only if the program imports it.
    """
    wrap_method(transformers.PreTrainedModel, "save_pretrained", _save_model)
    wrap_method(transformers.PreTrainedModel, "load_adapter", _load_peft_adapter)
    when_imported("peft.peft_model", lambda module: wrap_method(module.PeftModel, "load_adapter", _load_peft_adapter))
    when_imported("transformers.trainer", _install_in_trainer)


def _install_in_trainer(module: Any) -> None:
    # The method is private, and a version without it must still be importable.
    if hasattr(getattr(module, "Trainer", None), "_load_from_checkpoint"):
        wrap_method(module.Trainer, "_load_from_checkpoint", _resume)


@functools.cache
def install_for_training() -> None:
    """Make Trainer and PEFT treat a trainable adapter as they treat PEFT's own. Both are slow to import."""
    if importlib.util.find_spec("accelerate"):
        wrap_method(transformers.Trainer, "_load_best_model", _load_best)
        wrap_method(transformers.Trainer, "_issue_warnings_after_load", _warn_of_other_keys)
    if importlib.util.find_spec("peft"):
        peft = importlib.import_module("peft")
        tuner = peft.tuners.tuners_utils.BaseTuner
        wrap_method(tuner, "inject_adapter", _inject)
        wrap_method(tuner, "disable_adapter_layers", functools.partial(_switch, False))
        wrap_method(tuner, "enable_adapter_layers", functools.partial(_switch, True))
        wrap_method(transformers.PreTrainedModel, "disable_adapters", functools.partial(_switch, False))
        wrap_method(transformers.PreTrainedModel, "enable_adapters", functools.partial(_switch, True))
        wrap_method(peft.PeftModel, "save_pretrained", _save_peft_model)
        wrap_method(peft.PeftModel, "disable_adapter", _disable)


def _bound(method: Method, *arguments: Any, **keywords: Any) -> dict[str, Any]:
    """Return all the arguments of a call but `self`, by name."""
    bound = inspect.signature(method).bind(None, *arguments, **keywords)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def _save_model(stock: Method, self: Any, *arguments: Any, **keywords: Any) -> Any:
    if not any(accelerated_blocks(self)):
        return stock(self, *arguments, **keywords)
    options = _bound(stock, *arguments, **keywords)
    saving.save_pretrained(self, stock, options)
    if trained_blocks(self) and self.should_save_on_this_rank(options["is_main_process"]):
        fingerprints.record(user_path(options["save_directory"]))
    return None


def _save_peft_model(stock: Method, self: Any, *arguments: Any, **keywords: Any) -> Any:
    """PEFT saves only the tensors of its own layers."""
    options = _bound(stock, *arguments, **keywords)
    adapter = trained_folder.gather(self, keywords.get("state_dict"), options["is_main_process"])
    result = stock(self, *arguments, **keywords)
    if adapter is not None:
        trained_folder.write(adapter, folder := user_path(options["save_directory"]))
        fingerprints.record(folder)
    return result


def _load_peft_adapter(stock: Method, self: Any, *arguments: Any, **keywords: Any) -> Any:
    result = stock(self, *arguments, **keywords)
    if trained_blocks(self):
        remove_duplicates(self)
    source = arguments[0] if arguments else keywords.get("model_id", keywords.get("peft_model_id"))
    if isinstance(source, str | os.PathLike):
        trained_folder.warn_unless_loaded(self, Path(source, keywords.get("subfolder") or ""))
    return result


def _inject(stock: Method, self: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
    """PEFT freezes every parameter that is not its own, and `prepare_model_for_kbit_training` freezes all of them.

    Programs import that function by name, so it cannot be wrapped. Instead, factors that are all frozen become
    trainable together with PEFT's first adapter.
    """
    factors = [each for trained in trained_blocks(model) for each in trained.adapter.parameters()]
    trainable, is_first = [each for each in factors if each.requires_grad], not hasattr(model, "peft_config")
    try:
        result = stock(self, model, *arguments, **keywords)
        if not trainable and is_first and any(each.requires_grad for each in model.parameters()):
            trainable = factors
        return result
    finally:
        for factor in trainable:
            factor.requires_grad_()


def _switch(is_enabled: bool, stock: Method, self: Any, *arguments: Any, **keywords: Any) -> Any:
    result = stock(self, *arguments, **keywords)
    set_enabled(self, is_enabled)
    return result


@contextlib.contextmanager
def _disable(stock: Method, self: Any) -> Iterator[None]:
    """DPO and its relatives get the reference model's logits this way."""
    with deselected(self), stock(self):
        yield


def _resume(stock: Method, self: Any, resume_from_checkpoint: str, *arguments: Any, **keywords: Any) -> Any:
    if not trained_blocks(self.model) and fingerprints.has_trained(Path(resume_from_checkpoint)):
        raise ValueError(
            f"{resume_from_checkpoint} has a trainable adapter for the experts, and the model has none; call "
            "moe_backends.lora.add_trainable with the same arguments as before, and then create the Trainer"
        )
    _restore(self, resume_from_checkpoint)
    return stock(self, resume_from_checkpoint, *arguments, **keywords)


def _load_best(stock: Method, self: Any) -> Any:
    _restore(self, self.state.best_model_checkpoint)
    return stock(self)


def _restore(trainer: Any, folder: str) -> None:
    """DeepSpeed restores every trainable parameter by itself, and so does FSDP unless it saves only PEFT's."""
    if not trained_blocks(trainer.model) or trainer.is_deepspeed_enabled:
        return
    if not trainer.is_fsdp_enabled or transformers.trainer._is_peft_model(trainer.model):
        trained_folder.restore(trainer.model, folder)


def _warn_of_other_keys(stock: Method, self: Any, load_result: Any) -> Any:
    """The factors are not in the checkpoint's own files, so they would be reported as missing."""
    missing = [key for key in load_result.missing_keys if ".adapters.trainable." not in key]
    return stock(self, type(load_result)(missing, load_result.unexpected_keys))
