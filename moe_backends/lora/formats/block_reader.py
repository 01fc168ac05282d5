"""One MoE block's tensors in an adapter's file, turned into factors. Every error names a tensor."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NoReturn

import torch

from moe_backends.base.checks import FLOATS
from moe_backends.config import MAX_EXPERTS
from moe_backends.lora.algebra import stacked
from moe_backends.lora.factors import Factors
from moe_backends.lora.formats.base_model import BaseModel
from moe_backends.lora.formats.config_reader import Settings, targets
from moe_backends.lora.formats.names import ROLES, WORDED, ExpertName
from moe_backends.lora.layouts import Layout


@dataclass(frozen=True)
class Stored:
    where: str
    name: ExpertName
    tensor: torch.Tensor

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self.where} {reason}")

    def refuse_shape(self, wanted: str) -> NoReturn:
        self.refuse(f"has shape {list(self.tensor.shape)}; {wanted}")


Sides = dict[str, Stored]  # "A" and "B"


@dataclass(frozen=True)
class Found:
    """`factors` are by role: "gate", "up" or "gate_up", and "down"."""

    layout: Layout
    count: int
    factors: dict[str, Factors]
    skips_experts: bool = False


@dataclass
class Block:
    name: str
    settings: Settings
    base: BaseModel
    modules: dict[tuple[str, int | None], Sides] = field(default_factory=dict)

    def add(self, stored: Stored) -> None:
        name, tensor = stored.name, stored.tensor
        if name.block != self.name:
            stored.refuse(f"is for a second set of experts in layer {name.layer}, beside {self.name}")
        if tensor.dtype not in FLOATS:
            stored.refuse(f"has dtype {tensor.dtype}; it must be {' or '.join(map(str, FLOATS))}")
        dims = (2,) if name.expert is not None else (3,) if name.leaf in ROLES else (2, 3)
        if tensor.dim() not in dims or not tensor.numel():
            stored.refuse_shape(f"under that name it must have {' or '.join(map(str, dims))} dimensions, none empty")
        if (name.expert or 0) >= MAX_EXPERTS:
            stored.refuse(f"is for expert {name.expert}, and a layer has at most {MAX_EXPERTS}")
        if not tensor.isfinite().all():
            stored.refuse("holds NaN or infinite values")
        sides = self.modules.setdefault((ROLES.get(name.leaf, name.leaf), name.expert), {})
        if sides.setdefault(name.side, stored) is not stored:
            stored.refuse(f"has the same role as {sides[name.side].where}")

    def read(self) -> Found:
        roles = {role: next(iter(sides.values())) for (role, _), sides in self.modules.items()}
        for one, others in (("", WORDED), ("base_layer", WORDED), ("gate_up", ("gate", "up"))):
            if one in roles and (other := next((role for role in others if role in roles), None)):
                roles[one].refuse(f"and {roles[other].where} belong to different layouts")
        return self._read_wrappers() if roles.keys() & {"", "base_layer"} else self._read_projections()

    def _read_projections(self) -> Found:
        """The layouts whose names say the projection. Each factor is stored either by expert or as one stack."""
        ids = {expert for _, expert in self.modules if expert is not None}
        stacks = [each for (_, expert), sides in self.modules.items() if expert is None for each in sides.values()]
        sizes = Counter(len(stack.tensor) for stack in stacks if len(stack.tensor) > 1)
        count = max([expert + 1 for expert in ids] + [size for size, _ in sizes.most_common(1)], default=1)
        for stack in stacks:
            if len(stack.tensor) not in (1, count):
                stack.refuse_shape(f"it must start with 1 or the number of experts, which is {count} in the others")
        self._check_widths()
        factors = {role: self._projection(role, count) for role in dict.fromkeys(role for role, _ in self.modules)}
        layout = Layout.PER_EXPERT if not stacks else Layout.SHARED_OUTER if ids else Layout.MOE_SHARED_LORAS
        return Found(
            layout, count, factors, not stacks and (len(ids) < count or self.settings.picks_experts(self.name))
        )

    def _check_widths(self) -> None:
        """The size that most tensors have is taken to be right, so that the error names the odd one."""
        widths: dict[str, list[tuple[int, Stored]]] = {"hidden": [], "intermediate": []}
        for (role, _), sides in self.modules.items():
            for side, stored in sides.items():
                width = stored.tensor.shape[-1 if side == "A" else -2]
                halves = 2 if (role, side) == ("gate_up", "B") else 1
                if width % halves:
                    stored.refuse_shape("gate and up together must have an even number of rows")
                kind = "hidden" if (role == "down") == (side == "B") else "intermediate"
                widths[kind].append((width // halves, stored))
        for kind, found in widths.items():
            for usual, _ in Counter(width for width, _ in found).most_common(1):
                witness = next(stored for width, stored in found if width == usual)
                for width, stored in found:
                    if width != usual:
                        stored.refuse_shape(f"the {kind} size is {usual} in {witness.where}")

    def _projection(self, role: str, count: int) -> Factors:
        whole = self.modules.get((role, None), {})
        own = [self.modules.get((role, expert), {}) for expert in range(count)]
        if not any(own):
            return self._factors(whole, None)
        for sides in own:
            for side in sides.keys() & whole.keys():
                sides[side].refuse(f"has the same role as {whole[side].where}")
        if whole and not all(own):
            next(iter(whole.values())).refuse(f"is for all experts, but expert {own.index({})} lacks the other factor")
        return stacked([self._factors(whole | sides, expert) if sides else None for expert, sides in enumerate(own)])

    def _factors(self, sides: Sides, expert: int | None) -> Factors:
        a, b = _both(sides)
        module = ".".join(str(part) for part in (self.name, "experts", expert, a.name.leaf) if part is not None)
        rank, tensors = self.settings.rank(module), []
        for stored, axis in ((a, -2), (b, -1)):
            if stored.tensor.shape[axis] != rank:
                stored.refuse_shape(f"by {self.settings.path.name} its rank must be {rank}")
            stack = stored.tensor if stored.tensor.dim() == 3 else stored.tensor[None]
            tensors.append(stack if expert is None or len(stack) == 1 else stack[expert, None])
        return Factors(tensors[0], tensors[1], self.settings.scale(module))

    def _read_wrappers(self) -> Found:
        """PEFT wraps the experts once for each parameter, and the names say only how deep a wrapper lies."""
        pairs = [_both(self.modules[leaf, None]) for leaf in ("base_layer", "") if (leaf, None) in self.modules]
        first = pairs[0][0]
        if ("", None) not in self.modules:
            first.refuse("is the inner of two pairs, and the outer one, experts.lora_A and lora_B, is missing")
        factors, count = {}, 0
        for role, (a, b) in zip(self._wrapped_roles(len(pairs), first), pairs, strict=True):
            module = f"{self.name}.experts.{WORDED[role]}"
            rank, shape = self.settings.rank(module), a.tensor.shape
            count = count or (shape[0] // rank if len(shape) == 2 else shape[0])
            wanted_a, wanted_b = ((count * rank,),) * 2 if first.tensor.dim() == 2 else ((count, rank), (rank, count))
            why = f"for {count or 'any number of'} experts at the rank of {rank} in {self.settings.path.name}"
            if shape[:-1] != wanted_a:
                a.refuse_shape(f"{why} it must start with {list(wanted_a) if count else 'a multiple of the rank'}")
            if b.tensor.shape[1:] != wanted_b:
                b.refuse_shape(f"{why} it must end with {list(wanted_b)}")
            by_expert = a.tensor.reshape(count, rank, -1), b.tensor.reshape(-1, rank, count).permute(2, 0, 1)
            factors[role] = Factors(*by_expert, self.settings.scale(module))
        if self._is_transposed(factors, pairs):
            factors = {role: replace(each, a=each.b.mT, b=each.a.mT) for role, each in factors.items()}
        return Found(Layout.FUSED if first.tensor.dim() == 2 else Layout.STACKED_3D, count, factors)

    def _wrapped_roles(self, count: int, first: Stored) -> list[str]:
        config, names = self.settings.content, {role: f"{self.name}.experts.{leaf}" for role, leaf in WORDED.items()}
        roles = [role for role in ("gate_up", "up", "down") if targets(config, "target_parameters", names[role])]
        if not roles and count == 2:
            return ["up" if self.base.gated is False else "gate_up", "down"]
        if not roles:
            named = {role for role in names if targets(config, "target_modules", names[role])}
            roles = ["gate_up"] * bool(named & {"gate_up", "gate"}) + ["down"] * ("down" in named)
        if len(roles) != count:
            first.refuse(
                f"is of an ambiguous layout: the experts have {count} pair(s) of factors, whose names do not say the "
                f"projection, and {self.settings.path.name} targets {len(roles)}; list just those in target_parameters"
            )
        return roles

    def _is_transposed(self, factors: dict[str, Factors], pairs: list[tuple[Stored, Stored]]) -> bool:
        """Whether B A is the transpose of the update, as it is for some releases of PEFT and some bases."""
        ways = [way for way in (False, True) if _sizes(factors, way)]
        if not ways:
            shapes = "; ".join(f"{stored.where} is {list(stored.tensor.shape)}" for pair in pairs for stored in pair)
            raise ValueError(f"these shapes fit no hidden and intermediate size of {', '.join(factors)}: {shapes}")
        version, family = self.settings.peft_version, self.base.family
        by_base = [way for way in ways if (_sizes(factors, way) or (0,))[0] == self.base.hidden_size]
        for decided in (ways, by_base):
            if len(decided) == 1:
                return decided[0]
        if pairs[0][0].tensor.dim() == 3:
            return False
        if version and version >= (0, 19, 1):
            return self.base.misleads_peft
        if version == (0, 19, 0):
            return not self.base.misleads_peft
        # Earlier releases take every parameter for [E, K, N]. Qwen3-VL's changed between releases of transformers.
        if family in ("gpt_oss", "llama4") and (version or "peft_version" not in self.settings.content):
            return False
        if version and family and family != "qwen3_vl_moe":
            return True
        raise ValueError(
            f"{pairs[0][0].where} is of an ambiguous layout: releases of PEFT differ in which way round A and B lie, "
            f"and neither the shapes nor {self.settings.path.name} tell; set its peft_version to the release that "
            "wrote it, or load it with base= (--base)"
        )


def _both(sides: Sides) -> tuple[Stored, Stored]:
    for side, other in ("AB", "BA"):
        if other not in sides:
            sides[side].refuse(f"has no lora_{other} to go with it")
    return sides["A"], sides["B"]


def _sizes(factors: dict[str, Factors], transposed: bool) -> tuple[int, int] | None:
    """The hidden and intermediate sizes, if the projections agree on them."""
    sizes = set()
    for role, each in factors.items():
        k, n = each.a.shape[2], each.b.shape[1]
        hidden, width = (n, k) if transposed != (role == "down") else (k, n)
        if role == "gate_up" and width % 2:
            return None
        sizes.add((hidden, width // 2 if role == "gate_up" else width))
    return sizes.pop() if len(sizes) == 1 else None
