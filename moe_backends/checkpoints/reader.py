"""Reading one MoE block from a checkpoint: first its config, then one expert's tensors at a time."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch

from moe_backends.base.checks import FLOATS, check_int
from moe_backends.checkpoints.files import Location, warn_of_adapter
from moe_backends.checkpoints.formats import FormatResolver
from moe_backends.checkpoints.model_config import ModelConfig
from moe_backends.checkpoints.module_format import ModuleFormat
from moe_backends.checkpoints.names import Block, Module, Projections, find_block
from moe_backends.checkpoints.schema import LATENT, check_weight, expected_tensors
from moe_backends.checkpoints.schemes import Scheme
from moe_backends.checkpoints.stored import StoredMatrix, Window
from moe_backends.checkpoints.tensors import TensorFiles
from moe_backends.checkpoints.vendors.auto_round import ROTATION_TENSOR
from moe_backends.config import MoEConfig
from moe_backends.parallel.placement import default_placement
from moe_backends.parallel.rank_layout import slots_of_ranks
from moe_backends.parallel.sharding import Shard
from moe_backends.quantization.formats import Quantization
from moe_backends.quantization.packing import dequantize, layouts
from moe_backends.specs import ExpertsSpec, experts_specs

_Expert = dict[str, list[StoredMatrix]]  # for gate_up and down, the one or two stored matrices that make it up
_PER_ROW_SUFFIXES = ("", "_scale", "_zero", "_bias")


class Source(NamedTuple):
    """Where a block's tensors are and how they are stored. `interleaved` means that gate and up rows alternate."""

    files: TensorFiles
    block: Block
    scheme: Scheme | None
    interleaved: bool


class LayerReader:
    """Reads one block's tensors on demand. The constructor reads only safetensors headers and group indices.

    It considers only the experts that the default placement gives to expert-parallel rank `rank` of `ranks`.

    Attributes:
        config: The given config, with the checkpoint's formats, or the requested ones where the weights are dense
            or are requantized.
        expansion: Which experts become dense because no format holds them, and from what, or "" if none do.
    """

    @classmethod
    def open(
        cls, model: Location, layer: int | str, overrides: Mapping[str, Any], ranks: int = 1, rank: int = 0
    ) -> Self:
        if not isinstance(layer, str):
            check_int("layer", layer, 0)
        model_config = ModelConfig.open(model, layer)
        overrides = {name: value for name, value in overrides.items() if name != "dtype" or value is not None}
        config, scheme = model_config.layer_config({**overrides, "quantization": None}), model_config.scheme()
        files, family = TensorFiles(model_config.model), model_config.family
        warn_of_adapter(model_config.model)
        block = find_block(files, layer, family.own_router and "router" not in overrides)
        return cls(config, Source(files, block, scheme, family.interleaved), overrides, ranks, rank)

    def __init__(
        self, config: MoEConfig, source: Source, overrides: Mapping[str, Any], ranks: int = 1, rank: int = 0
    ) -> None:
        """Only `quantization`, `shared_quantization` and `requantize` are read from `overrides`.

        With `requantize`, experts in another format are returned dequantized, for the caller to quantize again.
        """
        self._files, self._block, scheme, self._interleaved = source
        if ROTATION_TENSOR in self._files.shards:
            raise ValueError(f"{self._files.where(ROTATION_TENSOR)} is from rotations, which are not supported")
        self._formats = FormatResolver(scheme)
        routed, *shared = experts_specs(dataclasses.replace(config, num_redundant_experts=0))
        logical_ids = default_placement(config.counts).logical_ids
        self._experts = self._find_routed_experts(
            routed, {logical_ids[slot] for slot in slots_of_ranks(config, ranks)[rank]}
        )
        self._shared = [self._find_expert(spec, self._block.shared, "shared_experts.") for spec in shared]
        if not shared:
            self._reject(self._block.shared.values(), "the config has no shared expert")

        requested, target = overrides.get("quantization"), None
        parts = [_matrices(self._experts.values()), *[_matrices(self._shared)] * len(shared)]
        self._expanded_from = [*map(self._formats.expanded_from, parts), ""]
        self._reads_whole = [bool(self._formats.expanded_from(part)) or self._formats.is_mixed(part) for part in parts]
        keeps_weights = [self._formats.can_run_as(part, Quantization.of(requested)) for part in parts]
        if overrides.get("requantize") and not keeps_weights[0] and any(map(self._formats.format_of, parts[0])):
            requested, target = None, Quantization.of(requested)
        quantization = self._formats.common_format(parts[0], requested)
        shared_requested = overrides.get("shared_quantization", "same")
        if shared_requested == "same":  # if a quantized checkpoint has a dense shared expert, keep it dense
            is_quantized = any(self._formats.format_of(stored) for part in parts for stored in part)
            shared_requested = None if is_quantized and not all(keeps_weights) else requested
        shared_quantization = self._formats.common_format(parts[1], shared_requested) if shared else quantization
        self.config = dataclasses.replace(
            config,
            quantization=quantization,
            shared_quantization="same" if shared_quantization == quantization else shared_quantization,
        )
        self._specs = experts_specs(self.config)
        self._requantizes = target not in (None, quantization)
        if target is not None and self._requantizes:
            if target.static_activations:
                raise ValueError("static_activations needs input scales, which requantizing cannot compute")
            follows = shared_quantization or self._expanded_from[1]
            self.config = dataclasses.replace(
                config, quantization=target, shared_quantization="same" if follows else None
            )
        sources = zip(("routed experts", "shared expert"), self._expanded_from, strict=False)
        self.expansion = " and ".join(
            f"the {part} expanded from {source}" for part, source in sources if source and not self._requantizes
        )
        if self.expansion:
            warnings.warn(
                f"no format holds all of a block's experts packed, so it takes more memory than on disk, with "
                f"{self.expansion}; to pack them, pass quantization= and requantize=True to load_model",
                stacklevel=1,
            )

    def expert(self, logical_id: int, shard: Shard) -> dict[str, torch.Tensor]:
        """Return one routed expert's tensors.

        Weights are already sliced to `shard` where the format allows a partial read. Scales and biases are not.
        """
        return self._read(0, self._experts[logical_id], shard)

    def shared_expert(self, shard: Shard) -> dict[str, torch.Tensor]:
        return self._read(1, self._shared[0], shard)

    def gates(self) -> dict[str, torch.Tensor]:
        """Return the router's tensors and the shared expert's gate, dequantized, as keywords for `load_weights`."""
        config, block, columns = self.config, self._block, self.config.counts.num_router_columns
        if block.experts_only:
            return {}
        wanted = {"router": columns} | ({"shared_expert_gate": 1} if config.shared_expert_gate else {})
        self._reject((block.gates[name] for name in block.gates.keys() - wanted), "the config has no such gate")
        tensors = {}
        for name, rows in wanted.items():
            module = block.gates.get(name) or self._raise_missing("gate" if name == "router" else name)
            stored = StoredMatrix(self._files, module, rows, config.hidden_size)
            tensors[name] = self._formats.read_dense(stored)
            check_weight(stored.where(), tensors[name], torch.float32)
            if name == "router" and config.router.logit_bias:
                tensors["router_bias"] = stored.read("bias", FLOATS, (rows,))
            elif name == "router" and config.router.selection_bias and "bias" in stored and not block.selection_bias:
                tensors["selection_bias"] = stored.read("bias", FLOATS, (rows,))  # DeepSeek's own name for it
            if "bias" in stored:
                check_weight(stored.where("bias"), self._files.whole(module.tensor("bias")), torch.float32)
            stored.check_all_read()
        name = block.selection_bias or f"{block.prefix}gate.e_score_correction_bias"
        if config.router.selection_bias and "selection_bias" not in tensors:
            tensors["selection_bias"] = self._files.read(name, [(columns,), (1, columns)], FLOATS).flatten()
            check_weight(self._files.where(name), tensors["selection_bias"], torch.float32)
        elif block.selection_bias:
            raise ValueError(f"{self._files.where(name)} is unexpected: the config has no selection bias")
        return tensors

    def latent(self) -> dict[str, torch.Tensor]:
        """Return the projections around latent experts and their norm, dequantized, as keywords for `load_weights`."""
        modules, tensors = self._block.latent, {}
        shapes = {name: each.shape for name, each in expected_tensors(self.config).items() if name in LATENT}
        self._reject((modules[name] for name in modules.keys() - shapes), "the config has no such latent module")
        for name, shape in shapes.items():
            stored = StoredMatrix(self._files, modules.get(name) or self._raise_missing(name), shape[0], shape[-1])
            tensors[name] = self._formats.read_dense(stored) if shape[1:] else stored.read("weight", FLOATS, shape)
            check_weight(stored.where(), tensors[name], self.config.dtype)
            stored.check_all_read()
        return tensors

    def _find_routed_experts(self, spec: ExpertsSpec, wanted: set[int]) -> dict[int, _Expert]:
        block, count = self._block, spec.num_local_experts
        if not block.per_expert:
            return {
                index: self._find_expert(spec, block.stacked, "experts.", (index, count)) for index in sorted(wanted)
            }
        self._reject(block.stacked.values(), "the other experts are stored separately, not stacked")
        for index in block.per_expert.keys() - range(count):
            self._reject(block.per_expert[index].values(), f"the config has {count} experts")
        return {
            index: self._find_expert(spec, block.per_expert[index], f"experts.{index}.") for index in sorted(wanted)
        }

    def _find_expert(
        self, spec: ExpertsSpec, modules: Projections, prefix: str, stack: tuple[int, int] | None = None
    ) -> _Expert:
        parts, inner, hidden = spec.matrices["gate_up"]
        rows = {"gate_up": parts * inner} if "gate_up" in modules else dict.fromkeys(["gate", "up"][-parts:], inner)
        shapes = {role: (count, hidden) for role, count in rows.items()} | {"down": (hidden, inner)}
        self._reject((modules[role] for role in modules.keys() - shapes), "the activation does not use it")
        stored = [
            StoredMatrix(self._files, modules.get(role) or self._raise_missing(f"{prefix}{role}_proj"), *shape, stack)
            for role, shape in shapes.items()
        ]
        # A fused parameter may be stored transposed, which only the shape of a non-square matrix reveals. Both
        # matrices can be square only if the expert is ungated.
        if all(s.module.is_parameter and "weight" in s for s in stored) and any(
            s.rows != s.depth and s.shape("weight") == (s.depth, s.rows) for s in stored
        ):
            stored = [dataclasses.replace(s, transposed=True) for s in stored]
        return {"gate_up": stored[:-1], "down": stored[-1:]}

    def _read(self, part: int, expert: _Expert, shard: Shard) -> dict[str, torch.Tensor]:
        spec = self._specs[part]
        shard = Shard.whole(spec) if self._reads_whole[part] else shard
        if not self._requantizes or spec.quantization is None:
            return self._read_stored(spec, expert, shard)
        # The new format's scales may span shards, so every rank reads whole matrices.
        packed = self._read_stored(spec, expert, Shard.whole(spec))
        tensors = {name: tensor for name, tensor in packed.items() if name.endswith("_bias")}
        for name, matrix in spec.matrices.items():
            own = {suffix: packed[name + suffix] for suffix in layouts(spec.quantization, matrix)}
            tensors[name] = dequantize(spec.quantization, matrix, own)
            check_weight(expert[name][0].where(), tensors[name], spec.dtype, self.config.quantizations[0])
        return tensors

    def _read_stored(self, spec: ExpertsSpec, expert: _Expert, shard: Shard) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        for name, matrices in expert.items():
            pieces = [
                self._read_matrix(spec, self._restrict_to_shard(spec, name, stored, shard)) for stored in matrices
            ]
            if len(pieces) < spec.matrices[name].parts:
                pieces = self._split_gate_up(spec, matrices[0], pieces[0])
            tensors |= {name + suffix: torch.cat([piece[suffix] for piece in pieces]) for suffix in pieces[0]}
            if (scales := tensors.get(f"{name}_input_scale")) is not None:
                if scales.min() != scales.max():
                    warnings.warn(
                        "gate and up share an input but differ in its scale; the larger is used", stacklevel=1
                    )
                tensors[f"{name}_input_scale"] = scales.max()
        return tensors

    def _restrict_to_shard(self, spec: ExpertsSpec, name: str, stored: StoredMatrix, shard: Shard) -> StoredMatrix:
        wanted = None if self._formats.format_of(stored) else spec.quantization
        scales_span_shards = wanted and (isinstance(wanted.group_size, str) or wanted.format.weights.scale == "e4m3")
        if shard.is_whole or scales_span_shards:  # the quantizer needs the whole matrix to compute such scales
            return stored
        spans = [(shard.start, shard.end)]
        if name == "gate_up" and stored.rows > shard.width:  # gate and up are fused in this matrix
            up = shard.width + shard.start, shard.width + shard.end
            spans = [(2 * shard.start, 2 * shard.end)] if self._interleaved else [*spans, up]
        return dataclasses.replace(stored, window=Window(int(name == "down"), spans))

    def _read_matrix(self, spec: ExpertsSpec, stored: StoredMatrix) -> dict[str, torch.Tensor]:
        found = self._formats.format_of(stored)
        if isinstance(found, ModuleFormat) and spec.quantization is not None:
            piece = self._formats.decode(stored, found, spec.quantization)
        else:
            shape = stored.rows, stored.depth
            piece = {"": self._formats.read_dense(stored) if found else stored.values("weight", FLOATS, shape)}
            check_weight(stored.where(None if found else "weight"), piece[""], spec.dtype, spec.quantization)
        if spec.bias:
            piece["_bias"] = stored.read("bias", FLOATS, (stored.rows,))
            check_weight(stored.where("bias"), piece["_bias"], spec.dtype)
        stored.check_all_read()
        return piece

    def _split_gate_up(
        self, spec: ExpertsSpec, stored: StoredMatrix, fused: dict[str, torch.Tensor]
    ) -> list[dict[str, torch.Tensor]]:
        """Split the tensors of a fused matrix into those of gate and those of up."""
        block_rows = spec.quantization.format.weights.group_rows if spec.quantization and "_scale" in fused else 1
        if block_rows > 1 and (self._interleaved or spec.intermediate_size % block_rows):
            raise ValueError(f"{stored.where()} has scale blocks that span both gate and up, which is not supported")

        def half(tensor: torch.Tensor, part: int) -> torch.Tensor:
            return tensor[part::2] if self._interleaved else tensor.chunk(2)[part]

        return [{key: half(t, part) if key in _PER_ROW_SUFFIXES else t for key, t in fused.items()} for part in (0, 1)]

    def _raise_missing(self, module: str) -> Module:
        raise ValueError(f"{self._files.listing}: {self._block.prefix}{module} is missing")

    def _reject(self, modules: Iterable[Module], reason: str) -> None:
        for module in modules:
            raise ValueError(f"{self._files.where(min(module.tensors.values()))} is unexpected: {reason}")


def _matrices(experts: Iterable[_Expert]) -> list[StoredMatrix]:
    return [stored for expert in experts for parts in expert.values() for stored in parts]
