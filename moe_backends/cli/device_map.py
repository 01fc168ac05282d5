"""The options of `generate` that spread a model over devices, the host's memory and the disk."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from moe_backends.base.devices import accelerators, resolve_device

_STRATEGIES = "auto", "balanced", "balanced_low_0", "sequential"
_LIMIT = re.compile(r"(cpu|\d+)=(\d+(?:\.\d+)?[KMG]i?B)")


@dataclass(frozen=True)
class DeviceMap:
    """The arguments of `load_model` with the same names."""

    device_map: str | dict[str, str | int] | None
    max_memory: dict[int | str, int | str] | None
    offload_folder: Path | None
    offload: str | None

    @classmethod
    def parse(
        cls,
        device: str | None,
        device_map: str | None,
        max_memory: str | None,
        offload_folder: Path | None,
        offload: bool,
    ) -> "DeviceMap":
        if device is not None and device_map is not None:
            raise ValueError("pass --device or --device-map, not both")
        if offload and device_map is not None:
            raise ValueError("pass --offload or --device-map, not both")
        if max_memory is not None and device_map not in _STRATEGIES and not offload:
            raise ValueError("--max-memory needs a --device-map that chooses the devices, such as auto, or --offload")
        if offload_folder is not None and device_map is None:
            raise ValueError("--offload-folder needs a --device-map, such as auto")
        return cls(
            device_map if device_map is None or device_map in _STRATEGIES else _parse_mapping(device_map),
            None if max_memory is None else _parse_limits(max_memory),
            offload_folder,
            "auto" if offload else None,
        )


def _parse_mapping(text: str) -> dict[str, str | int]:
    """Return the map that a JSON object or one device's name stands for."""
    try:
        mapping = json.loads(text) if text.lstrip().startswith("{") else {"": text}
        for device in mapping.values():
            if device != "disk" and (device is None or resolve_device(device).type == "meta"):
                raise ValueError(f"{device} cannot hold weights")
    except ValueError as error:
        raise ValueError(
            f"--device-map must be {', '.join(_STRATEGIES)}, a device, or a JSON object that maps modules to devices: "
            f"{error}"
        ) from error
    return mapping


def _parse_limits(text: str) -> dict[int | str, int | str]:
    limits: dict[int | str, int | str] = {}
    for part in text.split(","):
        if not (found := _LIMIT.fullmatch(part.replace(" ", ""))):
            raise ValueError(f"--max-memory must be comma-separated limits, such as 0=20GiB,cpu=60GiB; got {text!r}")
        device, size = found.groups()
        if device != "cpu" and int(device) >= len(accelerators()):
            raise ValueError(f"--max-memory names GPU {device}, but this machine has {len(accelerators())} GPUs")
        limits[device if device == "cpu" else int(device)] = size
    return limits
