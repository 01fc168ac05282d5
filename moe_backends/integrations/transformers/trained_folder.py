"""Keeping the trainable adapter in a folder that `save_pretrained` writes, and resuming from there.

It is an ordinary adapter in a subfolder, so the checkpoint's own files stay as every other reader expects them.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from moe_backends.base.scratch import scratch_folder
from moe_backends.checkpoints.names import layer_number
from moe_backends.integrations.transformers import fingerprints
from moe_backends.integrations.transformers.accelerated import accelerated_blocks
from moe_backends.integrations.transformers.adapter_guard import samples_of
from moe_backends.integrations.transformers.adapters import read_for
from moe_backends.integrations.transformers.fingerprints import TRAINED_FOLDER
from moe_backends.integrations.transformers.model_guard import changes_of
from moe_backends.integrations.transformers.trainable import experts_adapter, trained_blocks
from moe_backends.integrations.transformers.updating import WRAPPERS
from moe_backends.layer.adapters import local_factors
from moe_backends.lora import Adapter, LayerAdapter, Layout
from moe_backends.lora.factors import factor_names, with_factors


def gather(model: nn.Module, state_dict: Mapping[str, Any] | None, is_writer: bool) -> Adapter | None:
    """Return the trainable adapter if this rank has one to write, with the values that `state_dict` has for it.

    Under FSDP and DeepSpeed, Trainer gathers a state dict and saves it on one rank, which must wait for no other.
    """
    trained = trained_blocks(model)
    is_collective = state_dict is None or any(each.block.layer.parts.ranks.groups for each in trained)
    if not (trained and (is_writer or is_collective)):
        return None
    with changes_of(model)(), _using(model, state_dict or {}):
        adapter = experts_adapter(model)
    return adapter if is_writer else None


@contextlib.contextmanager
def _using(model: nn.Module, state_dict: Mapping[str, Any]) -> Iterator[None]:
    given = {WRAPPERS.sub("", key): tensor for key, tensor in state_dict.items() if ".trainable." in key}
    with contextlib.ExitStack() as undo:
        for host, block, adapter in trained_blocks(model):
            members, prefix = vars(adapter)["_parameters"], f"{WRAPPERS.sub('', host)}.layer.adapters.trainable."
            undo.callback(members.update, dict(members))
            members |= {name: given[prefix + name].to(block.layer.device) for name in members if prefix + name in given}
        yield


def write(adapter: Adapter | None, folder: Path) -> None:
    """Write the result of `gather` into a checkpoint's folder, replacing an earlier one.

    Call `fingerprints.record` once the checkpoint's own files are complete.
    """
    if adapter is None:
        return
    # Only a layout that fuses gate and up is compact and opens in PEFT for every family, but it joins two A's into one.
    layers = adapter.layers.values()
    is_joined = all(each.gate and each.up and each.gate.a is each.up.a for each in layers) or not adapter.gated
    (target := folder / TRAINED_FOLDER).mkdir(parents=True, exist_ok=True)
    with scratch_folder(target.parent) as scratch:
        adapter.save(scratch / "adapter", Layout.FUSED if is_joined else Layout.PER_EXPERT)
        for file in sorted((scratch / "adapter").iterdir()):
            file.replace(target / file.name)
    fingerprints.clear(folder)
    warnings.warn(
        f"the experts' trainable adapter is saved in the subfolder {TRAINED_FOLDER}, which only Trainer and "
        "moe_backends.load_adapter look for; for other programs, save moe_backends.lora.from_model(model)",
        stacklevel=1,
    )


@torch.no_grad()
def restore(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Copy the adapter that `write` left in `folder` into the model's parameters. All of it is checked first."""
    if not (source := Path(folder) / TRAINED_FOLDER).is_dir():
        raise FileNotFoundError(
            f"the model has a trainable adapter, but {folder} has no {TRAINED_FOLDER} to restore it from; it was saved "
            'without one, or by FSDP with another state_dict_type than "FULL_STATE_DICT"'
        )
    if stale := fingerprints.why_stale(Path(folder)):
        raise ValueError(f"{stale}; resume from another checkpoint")
    saved, trained = read_for(model, source), {layer_number(each.host): each for each in trained_blocks(model)}
    if set(saved.layers) != set(trained):
        raise ValueError(
            f"{source} is for the layers {list(saved.layers)}, and the model's adapter for {list(trained)}"
        )
    fitted = [(trained[n], _fitted(layer, trained[n].adapter.outline, source)) for n, layer in saved.layers.items()]
    with changes_of(model)():
        for (_, block, adapter), layer in fitted:
            for name, value in local_factors(block.layer.parts, layer).items():
                factor = adapter.factors[name]
                value = value.to(factor.device, factor.dtype).expand(factor.shape)
                if isinstance(factor, DTensor):
                    value = distribute_tensor(value, factor.device_mesh, factor.placements, src_data_rank=None)
                factor.copy_(value)
            block.adapter_samples[block.adapter_slots.index(adapter.slot)] = samples_of(layer)


def warn_unless_loaded(model: nn.Module, folder: Path) -> None:
    """Warn if `folder`, from which PEFT has loaded its adapter, has one for the experts that the model lacks."""
    with contextlib.suppress(OSError):  # PEFT also takes hub ids
        if fingerprints.has_trained(folder) and not _is_loaded(model, folder / TRAINED_FOLDER):
            warnings.warn(
                f"{folder} also holds an adapter for the experts, in {TRAINED_FOLDER}, which is not applied here; "
                "pass the same folder to moe_backends.load_adapter too",
                stacklevel=1,
            )


def _is_loaded(model: nn.Module, source: Path) -> bool:
    """Return whether the model was given the adapter in `source`, going by its first layer."""
    loaded = [each for _, block in accelerated_blocks(model) for each in block.adapter_samples.values()]
    if not loaded:
        return False
    saved = samples_of(next(iter(read_for(model, source).layers.values())))
    return any(
        each.keys() == saved.keys()
        and all(
            each[name].shape == value.shape and (each[name] - value).norm() <= 1e-4 * value.norm()
            for name, value in saved.items()
        )
        for each in loaded
    )


def _fitted(saved: LayerAdapter, outline: LayerAdapter, source: Path) -> LayerAdapter:
    """Return the model's adapter, whose shapes and scales are in `outline`, with the values of `saved`.

    In `saved`, a factor that is the same for all experts has one row.
    """
    tensors: dict[str, torch.Tensor] = {}
    fits = saved.projections.keys() == outline.projections.keys()
    for role, names in factor_names(outline).items() if fits else ():
        given, own = saved.projections[role], outline.projections[role]
        fits &= given.scale == own.scale
        for name, value, like in zip(names, (given.a, given.b), (own.a, own.b), strict=True):
            fits &= value.shape[1:] == like.shape[1:] and len(value) in (1, len(like))
            fits &= torch.equal(tensors.setdefault(name, value), value)  # an A that gate and up share
    if not fits:
        raise ValueError(
            f"the adapter in {source} has another rank, alpha or shared_outer than the model's; give add_trainable the "
            "same arguments as before, or call load_adapter(model, folder, trainable=True) instead"
        )
    return with_factors(outline, tensors)
