"""A stock block's tensors: which tensor of a layer each one is, and lending them to that layer."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import nn
from torch.utils.dlpack import from_dlpack

from moe_backends.backend import Weights
from moe_backends.checkpoints.names import Block
from moe_backends.checkpoints.tensors import TensorsInMemory
from moe_backends.integrations.transformers.constant import Constant
from moe_backends.integrations.transformers.stock import Ref


class Role(NamedTuple):
    """What a tensor of a block is to a layer.

    Attributes:
        keyword: The tensor's keyword in `MoELayer.load_weights`.
        half: 0 if it has only the gate's rows of that tensor, 1 if only up's, and None if all.
        expert: The logical id of the one routed expert that it belongs to, if it does not have all.
    """

    keyword: str
    half: int | None = None
    expert: int | None = None

    @property
    def part(self) -> str:
        """The field of `Borrowed` that it belongs to."""
        if self.keyword.startswith(("gate_up", "down")):
            return "experts"
        return "shared" if self.keyword.startswith(("shared_gate_up", "shared_down")) else "router"


def role_of(name: str, is_gated: bool) -> Role | None:
    """Return the role of a dense tensor, by its name within a block in a model or in a checkpoint."""
    block = Block("")
    try:
        block.add(TensorsInMemory({}), "", name)
    except ValueError:
        return None
    if block.selection_bias:
        return Role("selection_bias")
    groups = [("", None, block.stacked), ("", None, block.gates), ("shared_", None, block.shared)]
    for prefix, expert, modules in [*groups, *(("", expert, own) for expert, own in block.per_expert.items())]:
        for matrix, module in modules.items():
            if module.tensors.keys() <= {"weight", "bias"}:
                is_half, suffix = matrix in ("gate", "up"), "_bias" if "bias" in module.tensors else ""
                half = int(matrix == "up") if is_half and is_gated else None
                return Role(prefix + ("gate_up" if is_half else matrix) + suffix, half, expert)
    return None


class StockTensor:
    """A parameter or buffer of a stock module. It is looked up on each use, since users and libraries replace it."""

    def __init__(self, module: nn.Module, name: str, role: Role) -> None:
        self.module, self.name, self.role = Ref(module), name, role
        self.kind = "_buffers" if name in module._buffers else "_parameters"
        self.members: dict[str, Any] = vars(module)[self.kind]
        self.shape = self.get().shape

    def get(self) -> torch.Tensor:
        tensor = self.members.get(self.name)
        return getattr(self.module.get(), self.name) if tensor is None else tensor  # as under a parametrization

    def convert(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Convert it and the others of its kind in its module. That module may be gone, as in a copy of the layer."""
        stand_in = nn.Module()
        vars(stand_in)[self.kind] = self.members
        stand_in._apply(fn)


class StockLender:
    """Implements `borrowed.Lender` for the router, the routed experts or the shared expert.

    Args:
        tensors: The part's stock tensors, by their names within the block.
        experts: The number of routed experts.
        is_transposed: Whether the routed experts' matrices are stored as [E, in, out].

    Attributes:
        follows_layer: Whether converting the layer converts the stock tensors. It is off while the layer follows them.
    """

    def __init__(self, tensors: Mapping[str, StockTensor], experts: int, is_transposed: bool) -> None:
        self.stock, self.experts, self.is_transposed = dict(tensors), experts, is_transposed
        self._whole = {_name(each.role): each for each in tensors.values() if each.role.half is None}
        self._halves = sorted((each for each in tensors.values() if each.role.half is not None), key=lambda t: t.role)
        self.follows_layer = True
        self._joined: torch.Tensor | None = None
        # What each call reads is kept flat, so that a compiled call has few guards.
        owners = {id(each.members): each.members for each in tensors.values()}
        self._members = list(owners.values())
        self._entries = Constant(
            tuple(
                (key, list(owners).index(id(each.members)), each.name, tuple(each.shape), each.role.keyword, name)
                for key, each in tensors.items()
                for name in [_name(each.role) if each.role.half is None else None]
            )
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_joined": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.join()

    def fits(self, device: torch.device, dtype: torch.dtype | None = None) -> bool:
        """Whether a layer on `device` can use the tensors."""
        for key, owner, member, shape, _, _ in self._entries.get():
            tensor = self._get(key, owner, member)
            if not (is_plain(tensor) and tensor.shape == shape and tensor.device == device):
                return False
            if dtype is not None and tensor.dtype != dtype:
                return False
        return True

    def tensors(self) -> Weights:
        tensors = {}
        for key, owner, member, _, keyword, name in self._entries.get():
            if name is not None:
                tensors[name] = as_part(keyword, self._get(key, owner, member), self.experts, self.is_transposed)
            elif "gate_up" not in tensors:
                tensors["gate_up"] = self._gate_up()[None]
        return tensors

    def tensor(self, name: str) -> torch.Tensor | None:
        for key, owner, member, _, keyword, own in self._entries.get():
            if own == name:
                return as_part(keyword, self._get(key, owner, member), self.experts, self.is_transposed)
        return None

    def _get(self, key: str, owner: int, member: str) -> torch.Tensor:
        tensor = self._members[owner].get(member)
        return self.stock[key].get() if tensor is None else tensor

    def view(self, role: Role, tensor: torch.Tensor) -> torch.Tensor:
        """Return a stock tensor in the shape that the layer's part has."""
        return as_part(role.keyword, tensor, self.experts, self.is_transposed)

    def write(self, name: str, slot: int | None, value: torch.Tensor) -> None:
        pairs = [(self._whole[name], value)] if name in self._whole else zip(self._halves, value.chunk(2), strict=True)
        for stock, rows in pairs:
            target = stock.members.get(stock.name)
            if target is None or target.is_meta:
                raise ValueError(f"{stock.name} is offloaded or parametrized, so it cannot be written in place")
            self.view(stock.role, target)[... if slot is None else slot].copy_(rows)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        for stock in self.stock.values():
            if isinstance(parameter := stock.get(), nn.Parameter):
                yield _name(stock.role) if stock.role.half is None else ("gate", "up")[stock.role.half], parameter

    def owners(self) -> list[nn.Module]:
        return list(filter(None, {stock.module.get() for stock in self.stock.values()}))

    def is_within(self, modules: Container[nn.Module]) -> bool:
        """Whether all owners are among a model's `modules`. One that the user has replaced is not."""
        return all(stock.module.get() in modules for stock in self.stock.values())

    def convert(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        if self.follows_layer:
            for stock in {id(each.members): each for each in self.stock.values()}.values():
                stock.convert(fn)
        self.join()

    def join(self) -> None:
        """Put a shared expert's gate and up next to each other in memory, since the kernels take them as one matrix."""
        halves = [stock.members.get(stock.name) for stock in self._halves]
        if not halves or any(type(half) is not nn.Parameter or half.is_meta for half in halves):
            self._joined = None
            return
        gate, up = (stock.get() for stock in self._halves)
        if self._is_joined(gate, up):
            return
        self._joined = None
        if (gate.shape, gate.dtype, gate.device) == (up.shape, up.dtype, up.device) and _may_move(gate):
            with torch.inference_mode(False), torch.no_grad():
                self._joined = torch.cat([gate, up])
                # Libraries that save models take two views of one storage for tied weights, and drop one of them.
                # Through DLPack each half gets a storage object of its own, over the same memory.
                gate.data, up.data = map(from_dlpack, self._joined.chunk(2))

    def _gate_up(self) -> torch.Tensor:
        gate, up = self._halves[0].get(), self._halves[1].get()
        if not (torch.compiler.is_compiling() or torch.is_grad_enabled()) and self._is_joined(gate, up):
            assert self._joined is not None
            return self._joined
        return torch.cat([gate, up])

    def _is_joined(self, gate: torch.Tensor, up: torch.Tensor) -> bool:
        if self._joined is not None:
            start = self._joined.data_ptr()
            is_in_place = (gate.data_ptr(), up.data_ptr()) == (start, start + gate.nbytes)
            if not (is_in_place and gate.is_contiguous() and up.is_contiguous()):
                self._joined = None  # the parameters were replaced, so their old memory can be freed
        return self._joined is not None


def as_part(keyword: str, tensor: torch.Tensor, experts: int, is_transposed: bool) -> torch.Tensor:
    """Return a stock tensor in the shape that the layer's part has. The last arguments are those of `StockLender`."""
    if keyword in ("gate_up", "down"):
        if tensor.shape[0] > experts:  # LongCat may have rows for its zero experts, which it never reads
            tensor = tensor[:experts]
        return tensor.mT if is_transposed else tensor
    if keyword in ("shared_gate_up", "shared_down"):
        return tensor[None]
    return tensor.view(-1) if keyword == "selection_bias" and tensor.dim() > 1 else tensor


def is_plain(tensor: Any) -> TypeGuard[torch.Tensor]:
    """Whether a kernel can read it: a tensor, and not a subclass such as DTensor or a wrapper by `torch.func`."""
    if type(tensor) is not torch.Tensor:
        return type(tensor) is nn.Parameter
    return torch.compiler.is_compiling() or not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _name(role: Role) -> str:
    """Return the tensor's name within its part of the layer."""
    return role.keyword.removeprefix("shared_") if role.part == "shared" else role.keyword


def _may_move(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and (tensor.is_cuda or (tensor.is_cpu and not tensor.is_shared()))
