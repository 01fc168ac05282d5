"""Describes the public names and commands in JSON form, and finds changes to them that are not additions."""

import dataclasses
import inspect
import pkgutil

import torch
import typer.main

import moe_backends as mb
from tests.release import internals

# These may be aliases, which a signature or a class need not show. test_surface.py and test_plugins.py use them.
ALIASES = {("moe_backends.specs.ExpertsSpec", "live_share"), ("moe_backends.parallel.protocol.Dispatcher", "owed")}
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def resolve(path):
    return pkgutil.resolve_name(path)


def returned_classes(model):
    """Returns the classes that users receive but never import, and which may therefore move."""
    layer = mb.MoELayer(mb.MoEConfig(8, 8, 2, 1, dtype=torch.float32), "cpu", "portable")
    layer.load_weights(gate_up=torch.ones(2, 16, 8), down=torch.ones(2, 8, 8), router=torch.ones(2, 8))
    report, explanation = mb.accelerate(model, backend="portable"), mb.explain(device="cpu")
    return {
        "Partial": type(layer.partial(torch.ones(1, 8))),
        "Report": type(report),
        "Entry": type(report.entries[0]),
        "Explanation": type(explanation),
        "Verdict": type(explanation.verdicts[0]),
    }


def members(cls):
    """Returns the public attributes of a class, including those that are only annotated."""
    names = {name for base in cls.__mro__ for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if not name.startswith("_")}


def fields(cls):
    return [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def parameters(function):
    described = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        described[name] = {"kind": parameter.kind.name}
        if parameter.kind.name in _POSITIONAL:
            described[name]["position"] = position
        if parameter.default is not parameter.empty:
            described[name]["default"] = repr(parameter.default)
    return described


def commands(command=None, name="moe-backends"):
    """Returns each command's options by flag, and its arguments by position, since users never type their names."""
    command = command or typer.main.get_command(internals.command_line_app())
    described, position = {}, 0
    for parameter in command.params:
        entry = {"kind": "flag" if getattr(parameter, "is_flag", False) else parameter.param_type_name}
        entry |= {"nargs": parameter.nargs} | ({} if parameter.required else {"default": repr(parameter.default)})
        if parameter.param_type_name == "argument":
            described[f"argument {position}"] = entry
            position += 1
        else:
            described |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], entry)
    found = {name: described}
    for word, subcommand in getattr(command, "commands", {}).items():
        found |= commands(subcommand, f"{name} {word}")
    return found


def breaking_changes(old, new):
    """Returns a sentence for each change of parameters that could break a caller."""
    changes = []
    for name, before in old.items():
        if name not in new:
            changes.append(f"{name} is gone")
            continue
        after = new[name]
        if (before["kind"], after["kind"]) == ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD"):
            after = after | {"kind": "KEYWORD_ONLY"}
        if not before.items() <= after.items():
            changes.append(f"{name} was {before} and is {new[name]}")
    for name in new.keys() - old.keys():
        if "default" not in new[name] and not new[name]["kind"].startswith("VAR_"):
            changes.append(f"{name} is new and has no default")
    return changes
