"""Finding and naming devices without creating a context on one, so that the process can still fork."""

import torch

DeviceLike = torch.device | str | int | None


def accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator()
    if kind is None:
        return []
    # torch.cuda.device_count() uses NVML where it can, whereas is_available() would initialize the driver.
    return [torch.device(kind.type, index) for index in range(torch.get_device_module(kind).device_count())]


def resolve_device(device: DeviceLike) -> torch.device:
    """Return `device` as its tensors will report it, with an index if it has one. None selects the best one present."""
    present = accelerators()
    if device is None and torch.get_default_device().type == "meta":  # a model is being built without weights
        device = "meta"
    elif device is None:
        device = present[0].type if present else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be a name such as 'cpu', 'cuda' or 'cuda:1'; got {device!r}") from error
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is None:
        module = getattr(torch, device.type, None)
        is_initialized = module is not None and hasattr(module, "is_initialized") and module.is_initialized()
        device = torch.device(device.type, module.current_device() if module and is_initialized else 0)
    if device not in present:
        known = ", ".join(["cpu", *map(str, present)])
        raise ValueError(f"device {device} is not present; this machine and torch {torch.__version__} have: {known}")
    return device
