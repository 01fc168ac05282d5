"""Discovering backends, selecting one, and explaining the choice."""

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from stevedore import DriverManager, NamedExtensionManager
from stevedore.extension import Extension, error_on_conflict

from moe_backends.backend import Backend, BackendError, DiagnosingBackend
from moe_backends.base.checks import check_type
from moe_backends.base.devices import DeviceLike, accelerators, resolve_device
from moe_backends.config import MoEConfig
from moe_backends.portable.backend import PortableBackend
from moe_backends.specs import ExpertsSpec, experts_specs

GROUP = "moe_backends.backends"
VARIABLE = "MOE_BACKEND"
_MEMBERS = ("name", "device_type", "priority", "probe", "refusals", "build")
_FALLBACKS = "cpu", "portable"  # any backend that ranks above the second ranks above the first too


@dataclass(frozen=True)
class Verdict:
    """Why one backend is used or not. `status` is "chosen", "usable", "refused", "unavailable" or "broken"."""

    name: str
    status: str
    reason: str


@dataclass(frozen=True)
class Explanation:
    """The backend that a device gets, and why each of the others is not chosen. Printing it gives a table.

    `chosen` is None if a backend that was requested by name cannot be used. `problem` then says why.
    """

    device: torch.device
    chosen: str | None
    verdicts: tuple[Verdict, ...]
    problem: str | None = None

    def __str__(self) -> str:
        width = max(len(verdict.name) for verdict in self.verdicts)
        lines = [f"  {v.name:{width}}  {v.status:11}  {v.reason}" for v in self.verdicts]
        return "\n".join([f"{self.device}: {self.chosen or self.problem}", *lines])


def current_backend(device: DeviceLike = None) -> Backend:
    """Return the backend that `device` gets for a layer that no backend refuses. By default it is the best device."""
    return select((), resolve_device(device), None)


def explain(config: MoEConfig | None = None, device: DeviceLike = None, backend: str | None = None) -> Explanation:
    """Return which backend `MoELayer(config, device, backend)` would get, and why.

    Without a config, only the device is considered.
    """
    if config is not None:
        check_type("config", config, MoEConfig)
    specs, device = experts_specs(config) if config else (), resolve_device(device)
    verdicts = {name: _with_diagnosis(_evaluate(name, each, specs, device), each) for name, each in plugins().items()}
    name, source = _requested(backend)
    try:
        chosen, problem = _select_without_warning(specs, device, backend).name, None
    except BackendError as error:
        chosen, problem = None, str(error)
    for verdict in verdicts.values():
        if verdict.name == chosen:
            verdicts[chosen] = Verdict(chosen, "chosen", verdict.reason)
        elif verdict.status == "usable":
            why = f"{source} asks for {name}" if name else f"{chosen} ranks higher"
            verdicts[verdict.name] = Verdict(verdict.name, "usable", f"{verdict.reason}; but {why}")
    return Explanation(device, chosen, tuple(verdicts.values()), problem)


def wanted_device(backend: str | Backend | None) -> torch.device:
    """Return the CPU if the requested backend runs only there, and otherwise the best device present."""
    plugin = plugins().get(_requested(backend)[0] or "") if backend is None or isinstance(backend, str) else backend
    return resolve_device("cpu" if getattr(plugin, "device_type", None) == "cpu" else None)


def select(specs: Sequence[ExpertsSpec], device: torch.device, backend: str | Backend | None) -> Backend:
    """Return the backend to use for `specs` on `device`.

    A requested backend never falls back to another. Automatic selection warns once if a backend is broken, or if it
    had to skip the device's own backend.
    """
    chosen = _select_without_warning(specs, device, backend)
    if backend is None and _requested(None)[0] is None:
        reasons, is_past = [], False
        for name, plugin in plugins().items():
            is_past |= plugin is chosen
            if is_past and name in _FALLBACKS and not isinstance(plugin, BaseException):
                continue  # probing the CPU backend would compile it
            verdict = _evaluate(name, plugin, specs, device)
            is_for_device = getattr(plugin, "device_type", None) == device.type
            is_fallback = chosen.device_type is None or chosen.name in _FALLBACKS
            if verdict.status == "broken" or (is_for_device and is_fallback and not is_past):
                reasons.append(f"not {name}: {verdict.reason}")
        if reasons:
            _warn_once(f"using backend {chosen.name} on {device}, {'; '.join(reasons)}")
    return chosen


def select_for_host(spec: ExpertsSpec) -> Backend:
    """Return the backend for offloaded experts. A backend that was requested by name is the accelerator's."""
    plugin = plugins().get("cpu", BackendError("it is not installed"))
    verdict = _evaluate("cpu", plugin, [spec], torch.device("cpu"))
    if verdict.status == "usable" and not isinstance(plugin, BaseException):
        return plugin
    _warn_once(f"using backend portable for offloaded experts, not cpu: {verdict.reason}")
    return select([spec], torch.device("cpu"), "portable")


def _select_without_warning(
    specs: Sequence[ExpertsSpec], device: torch.device, backend: str | Backend | None
) -> Backend:
    if backend is not None and not isinstance(backend, str):
        _check_members(backend)
        candidates: Mapping[str, Backend | BaseException] = {backend.name: backend}
        source = "the backend argument"
    else:
        wanted, source = _requested(backend)
        candidates = plugins()
        if wanted is not None:
            if wanted not in candidates:
                raise BackendError(f"{source} names an unknown backend {wanted!r}; installed: {', '.join(candidates)}")
            candidates = {wanted: candidates[wanted]}
    for name, plugin in candidates.items():
        verdict = _evaluate(name, plugin, specs, device)
        if verdict.status == "usable" and not isinstance(plugin, BaseException):
            return plugin
    cause = plugin if isinstance(plugin, BaseException) else None
    reason = _with_diagnosis(verdict, plugin).reason
    raise BackendError(f"backend {name!r}, from {source}, cannot be used on {device}: {reason}") from cause


def _requested(backend: str | None) -> tuple[str | None, str]:
    """Return the name of the requested backend, or None, and where the request came from."""
    if backend is not None:
        return backend, "the backend argument"
    name = os.environ.get(VARIABLE, "").strip()
    return (name, VARIABLE) if name else (None, "automatic selection")


def _evaluate(
    name: str, plugin: Backend | BaseException, specs: Sequence[ExpertsSpec], device: torch.device
) -> Verdict:
    if isinstance(plugin, BaseException):
        return Verdict(name, "broken", f"it failed to load: {type(plugin).__name__}: {plugin}")
    if plugin.device_type not in (None, device.type):
        return Verdict(name, "unavailable", f"it runs on {plugin.device_type} devices, not on {device.type}")
    try:
        capabilities = plugin.probe(device)
        missing = sorted({feature for spec in specs for feature in spec.features - capabilities.features})
        refusals = [f"it does not support {', '.join(missing)}"] if missing else []
        refusals += [reason for spec in specs for reason in plugin.refusals(spec, device)]
    except BackendError as error:
        return Verdict(name, "unavailable", str(error))
    except Exception as error:
        return Verdict(name, "broken", f"its probe failed: {type(error).__name__}: {error}")
    return Verdict(name, "refused", "; ".join(refusals)) if refusals else Verdict(name, "usable", capabilities.summary)


def _with_diagnosis(verdict: Verdict, plugin: Backend | BaseException) -> Verdict:
    """Add the backend's diagnosis to a verdict, if the machine has no device of its type. Diagnosing may be slow."""
    present = {None, "cpu", *(device.type for device in accelerators())}
    if isinstance(plugin, BaseException) or plugin.device_type in present or not isinstance(plugin, DiagnosingBackend):
        return verdict
    try:
        return Verdict(verdict.name, verdict.status, f"{verdict.reason}, and there are none: {plugin.diagnose()}")
    except Exception as error:
        return Verdict(verdict.name, "broken", f"its diagnosis failed: {type(error).__name__}: {error}")


@functools.cache
def plugins() -> Mapping[str, Backend | BaseException]:
    """Return each installed backend, or the exception that loading it raised, in order of priority.

    They are loaded on first use rather than on import, so a plugin and this package can be imported in either order.
    """
    found: dict[str, Backend | BaseException] = {}
    for name in sorted(set(NamedExtensionManager(GROUP, names=[]).entry_points_names())):
        try:  # a manager for each plugin, because stevedore lets one plugin's AssertionError abort the others
            plugin: Any = DriverManager(GROUP, name, invoke_on_load=True, conflict_resolver=_not_our_cpu).driver
            _check_members(plugin)
            if plugin.name != name:
                raise BackendError(f"it calls itself {plugin.name!r} but its entry point is {name!r}")
            found[name] = plugin
        except (Exception, SystemExit) as error:
            found[name] = error
    found.setdefault(PortableBackend.name, PortableBackend())  # a checkout that is not installed has no entry points

    def rank(name: str) -> tuple[int, str, str]:
        return -getattr(found[name], "priority", -1), _FALLBACKS[-1] if name in _FALLBACKS else name, name

    return {name: found[name] for name in sorted(found, key=rank)}


def _not_our_cpu(group: str, name: str, extensions: list[Extension[Any]]) -> Extension[Any]:
    """Let a plugin that is named "cpu" replace the built-in one. Any other shared name is an error."""
    others = [each for each in extensions if each.module_name != "moe_backends_cpu.backend"]
    return others[0] if len(others) == 1 else error_on_conflict(group, name, extensions)


def _check_members(backend: Backend) -> None:
    if missing := [member for member in _MEMBERS if not hasattr(backend, member)]:
        raise TypeError(f"{type(backend).__name__} is not a backend: it has no {', '.join(missing)}")
    check_type(f"the priority of backend {backend.name}", backend.priority, int)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"moe_backends: {message}", RuntimeWarning, stacklevel=2)
