"""Converting one MoE block's tensors in an adapter file to factors. Every error names a tensor."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NoReturn

import torch

from moe_backends.base.checks import FLOATS
from moe_backends.config import MAX_EXPERTS
from moe_backends.lora.algebra import stacked
from moe_backends.lora.factors import Factors
from moe_backends.lora.formats.base_model import BaseModel
from moe_backends.lora.formats.config_reader import AdapterConfig, targets
from moe_backends.lora.formats.names import PROJ_NAMES, ROLES, ExpertName
from moe_backends.lora.layouts import Layout


@dataclass(frozen=True)
class StoredFactor:
    where: str
    name: ExpertName
    tensor: torch.Tensor

    def reject(self, reason: str) -> NoReturn:
        raise ValueError(f"{self.where} {reason}")

    def reject_shape(self, wanted: str) -> NoReturn:
        self.reject(f"has shape {list(self.tensor.shape)}; {wanted}")


Sides = dict[str, StoredFactor]  # "A" and "B"


@dataclass(frozen=True)
class BlockFactors:
    """One block's factors for `count` experts, by role: "gate", "up" or "gate_up", and "down"."""

    layout: Layout
    count: int
    factors: dict[str, Factors]
    skips_experts: bool = False


@dataclass
class BlockReader:
    """Collects a block's tensors through `add`. Then `read` detects their layout and returns the factors."""

    name: str
    config: AdapterConfig
    base: BaseModel
    modules: dict[tuple[str, int | None], Sides] = field(default_factory=dict)

    def add(self, stored: StoredFactor) -> None:
        name, tensor = stored.name, stored.tensor
        if name.block != self.name:
            stored.reject(f"is for a second set of experts in layer {name.layer}, in addition to {self.name}")
        if tensor.dtype not in FLOATS:
            stored.reject(f"has dtype {tensor.dtype}; it must be {' or '.join(map(str, FLOATS))}")
        dims = (2,) if name.expert is not None else (3,) if name.leaf in ROLES else (2, 3)
        if tensor.dim() not in dims or not tensor.numel():
            stored.reject_shape(f"under that name it must have {' or '.join(map(str, dims))} dimensions, none empty")
        if (name.expert or 0) >= MAX_EXPERTS:
            stored.reject(f"is for expert {name.expert}, and a layer has at most {MAX_EXPERTS}")
        if not tensor.isfinite().all():
            stored.reject("holds NaN or infinite values")
        sides = self.modules.setdefault((ROLES.get(name.leaf, name.leaf), name.expert), {})
        if sides.setdefault(name.side, stored) is not stored:
            stored.reject(f"has the same role as {sides[name.side].where}")

    def read(self) -> BlockFactors:
        roles = {role: next(iter(sides.values())) for (role, _), sides in self.modules.items()}
        for one, others in (("", PROJ_NAMES), ("base_layer", PROJ_NAMES), ("gate_up", ("gate", "up"))):
            if one in roles and (other := next((role for role in others if role in roles), None)):
                roles[one].reject(f"and {roles[other].where} belong to different layouts")
        return self._read_wrappers() if roles.keys() & {"", "base_layer"} else self._read_projections()

    def _read_projections(self) -> BlockFactors:
        """Read a layout whose tensor names include the projection. A factor is stored per expert or as one stack."""
        ids = {expert for _, expert in self.modules if expert is not None}
        stacks = [each for (_, expert), sides in self.modules.items() if expert is None for each in sides.values()]
        sizes = Counter(len(stack.tensor) for stack in stacks if len(stack.tensor) > 1)
        count = max([expert + 1 for expert in ids] + [size for size, _ in sizes.most_common(1)], default=1)
        for stack in stacks:
            if len(stack.tensor) not in (1, count):
                stack.reject_shape(f"it must start with 1 or the number of experts, which is {count} in the others")
        self._check_widths()
        factors = {role: self._projection(role, count) for role in dict.fromkeys(role for role, _ in self.modules)}
        layout = Layout.PER_EXPERT if not stacks else Layout.SHARED_OUTER if ids else Layout.MOE_SHARED_LORAS
        return BlockFactors(
            layout, count, factors, not stacks and (len(ids) < count or self.config.targets_some_experts(self.name))
        )

    def _check_widths(self) -> None:
        """Check that the sizes agree. The most common size is assumed correct, so that the error names the outlier."""
        widths: dict[str, list[tuple[int, StoredFactor]]] = {"hidden": [], "intermediate": []}
        for (role, _), sides in self.modules.items():
            for side, stored in sides.items():
                width = stored.tensor.shape[-1 if side == "A" else -2]
                halves = 2 if (role, side) == ("gate_up", "B") else 1
                if width % halves:
                    stored.reject_shape("gate and up together must have an even number of rows")
                kind = "hidden" if (role == "down") == (side == "B") else "intermediate"
                widths[kind].append((width // halves, stored))
        for kind, found in widths.items():
            for common, _ in Counter(width for width, _ in found).most_common(1):
                example = next(stored for width, stored in found if width == common)
                for width, stored in found:
                    if width != common:
                        stored.reject_shape(f"the {kind} size is {common} in {example.where}")

    def _projection(self, role: str, count: int) -> Factors:
        for_all = self.modules.get((role, None), {})
        per_expert = [self.modules.get((role, expert), {}) for expert in range(count)]
        if not any(per_expert):
            return self._factors(for_all, None)
        for sides in per_expert:
            for side in sides.keys() & for_all.keys():
                sides[side].reject(f"has the same role as {for_all[side].where}")
        if for_all and not all(per_expert):
            next(iter(for_all.values())).reject(
                f"is for all experts, but expert {per_expert.index({})} lacks the other factor"
            )
        return stacked(
            [self._factors(for_all | sides, expert) if sides else None for expert, sides in enumerate(per_expert)]
        )

    def _factors(self, sides: Sides, expert: int | None) -> Factors:
        a, b = _a_and_b(sides)
        module = a.name.module(expert)
        rank, tensors = self.config.rank(module), []
        for stored, axis in ((a, -2), (b, -1)):
            if stored.tensor.shape[axis] != rank:
                stored.reject_shape(f"by {self.config.path.name} its rank must be {rank}")
            stack = stored.tensor if stored.tensor.dim() == 3 else stored.tensor[None]
            tensors.append(stack if expert is None or len(stack) == 1 else stack[expert, None])
        return Factors(tensors[0], tensors[1], self.config.scale(module))

    def _read_wrappers(self) -> BlockFactors:
        """Read a fused layout. PEFT nests one wrapper per parameter, and a name gives only the wrapper's depth."""
        pairs = [_a_and_b(self.modules[leaf, None]) for leaf in ("base_layer", "") if (leaf, None) in self.modules]
        first = pairs[0][0]
        if ("", None) not in self.modules:
            first.reject("is the inner of two pairs, and the outer one, experts.lora_A and lora_B, is missing")
        factors, count = {}, 0
        for role, (a, b) in zip(self._wrapped_roles(len(pairs), first), pairs, strict=True):
            module = f"{self.name}.experts.{PROJ_NAMES[role]}"
            rank, shape = self.config.rank(module), a.tensor.shape
            count = count or (shape[0] // rank if len(shape) == 2 else shape[0])
            wanted_a, wanted_b = ((count * rank,),) * 2 if first.tensor.dim() == 2 else ((count, rank), (rank, count))
            why = f"for {count or 'any number of'} experts at the rank of {rank} in {self.config.path.name}"
            if shape[:-1] != wanted_a:
                a.reject_shape(f"{why} it must start with {list(wanted_a) if count else 'a multiple of the rank'}")
            if b.tensor.shape[1:] != wanted_b:
                b.reject_shape(f"{why} it must end with {list(wanted_b)}")
            by_expert = a.tensor.reshape(count, rank, -1), b.tensor.reshape(-1, rank, count).permute(2, 0, 1)
            factors[role] = Factors(*by_expert, self.config.scale(module))
        if self._is_transposed(factors, pairs):
            factors = {role: replace(each, a=each.b.mT, b=each.a.mT) for role, each in factors.items()}
        return BlockFactors(Layout.FUSED if first.tensor.dim() == 2 else Layout.STACKED_3D, count, factors)

    def _wrapped_roles(self, count: int, first: StoredFactor) -> list[str]:
        content, names = self.config.content, {role: f"{self.name}.experts.{leaf}" for role, leaf in PROJ_NAMES.items()}
        roles = [role for role in ("gate_up", "up", "down") if targets(content, "target_parameters", names[role])]
        if not roles and count == 2:
            return ["up" if self.base.gated is False else "gate_up", "down"]
        if not roles:
            named = {role for role in names if targets(content, "target_modules", names[role])}
            roles = ["gate_up"] * bool(named & {"gate_up", "gate"}) + ["down"] * ("down" in named)
        if len(roles) != count:
            first.reject(
                f"has an ambiguous layout: the experts have {count} pair(s) of factors, whose names do not say the "
                f"projection, and {self.config.path.name} targets {len(roles)}; list just those in target_parameters"
            )
        return roles

    def _is_transposed(self, factors: dict[str, Factors], pairs: list[tuple[StoredFactor, StoredFactor]]) -> bool:
        """Return whether B @ A is the transpose of the update, as it is for some PEFT releases and base models."""
        candidates = [transposed for transposed in (False, True) if _sizes(factors, transposed)]
        if not candidates:
            shapes = "; ".join(f"{stored.where} is {list(stored.tensor.shape)}" for pair in pairs for stored in pair)
            raise ValueError(f"these shapes fit no hidden and intermediate size of {', '.join(factors)}: {shapes}")
        version, family = self.config.peft_version, self.base.family
        by_base = [
            transposed for transposed in candidates if (_sizes(factors, transposed) or (0,))[0] == self.base.hidden_size
        ]
        for decided in (candidates, by_base):
            if len(decided) == 1:
                return decided[0]
        if pairs[0][0].tensor.dim() == 3:
            return False
        if version and version >= (0, 19, 1):
            return self.base.peft_transposes
        if version == (0, 19, 0):
            return not self.base.peft_transposes
        # Earlier releases assume that every parameter is [E, K, N]. Qwen3-VL's shape depends on transformers' version.
        if family in ("gpt_oss", "llama4") and (version or "peft_version" not in self.config.content):
            return False
        if version and family and family != "qwen3_vl_moe":
            return True
        raise ValueError(
            f"{pairs[0][0].where} has an ambiguous layout: some releases of PEFT store the transposed update, "
            f"and neither the shapes nor {self.config.path.name} say which; set its peft_version to the release that "
            "wrote it, or load it with base= (--base)"
        )


def _a_and_b(sides: Sides) -> tuple[StoredFactor, StoredFactor]:
    for side, other in ("AB", "BA"):
        if other not in sides:
            sides[side].reject(f"has no lora_{other} to go with it")
    return sides["A"], sides["B"]


def _sizes(factors: dict[str, Factors], transposed: bool) -> tuple[int, int] | None:
    """Return the hidden and intermediate sizes, or None if the projections disagree on them."""
    sizes = set()
    for role, each in factors.items():
        k, n = each.a.shape[2], each.b.shape[1]
        hidden, width = (n, k) if transposed != (role == "down") else (k, n)
        if role == "gate_up" and width % 2:
            return None
        sizes.add((hidden, width // 2 if role == "gate_up" else width))
    return sizes.pop() if len(sizes) == 1 else None
