"""One MoE block of a checkpoint, as a config and as one expert's tensors at a time."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from moe_backends.checkpoints.decoders import is_out_of_order
from moe_backends.checkpoints.model_config import ModelConfig
from moe_backends.checkpoints.names import Module, Projections, find_block
from moe_backends.checkpoints.schemes import Reading
from moe_backends.checkpoints.stored import Stored, Window
from moe_backends.checkpoints.tensors import TensorFiles
from moe_backends.checks import FLOATS, check_int
from moe_backends.loading import check_quantizable
from moe_backends.parallel.share import slots_of_ranks
from moe_backends.placement import default_placement
from moe_backends.quantization.formats import Quantization, simplest
from moe_backends.quantization.packing import Matrix, dequantize
from moe_backends.sharding import Shard
from moe_backends.specs import ExpertsSpec, experts_specs

_Expert = dict[str, list[Stored]]  # for gate_up and down, the one or two stored matrices that make it up
_BY_ROW = ("", "_scale", "_zero", "_bias")
_SCALE_KEYS = ("scales", "weight_scale", "weight_scale_second")


class LayerReader:
    """Building one reads headers and group indices only. `config` then has the formats that the files have.

    It looks only at the experts that the default placement gives to number `rank` of `ranks`.
    """

    def __init__(
        self, model: str | os.PathLike[str], layer: int, overrides: Mapping[str, Any], ranks: int = 1, rank: int = 0
    ) -> None:
        check_int("layer", layer, 0)
        source = ModelConfig(model)
        overrides = {name: value for name, value in overrides.items() if name != "dtype" or value is not None}
        config = source.layer_config({**overrides, "quantization": None})
        self._scheme, self._interleaved = source.scheme(), source.family.interleaved
        self._files = TensorFiles(source.model)
        self._block = find_block(self._files, layer)
        routed, *shared = experts_specs(dataclasses.replace(config, num_redundant_experts=0))
        logical_ids = default_placement(config.counts).logical_ids
        self._experts = self._routed_experts(
            routed, {logical_ids[slot] for slot in slots_of_ranks(config, ranks)[rank]}
        )
        self._shared = [self._expert(spec, self._block.shared, "shared_experts.") for spec in shared]
        if not shared:
            self._refuse(self._block.shared.values(), "the config has no shared expert")

        asked = overrides.get("quantization")
        quantization = self._settle(self._experts.values(), asked)
        shared_asked = overrides.get("shared_quantization", "same")
        if shared_asked == "same":  # a checkpoint that leaves its shared expert dense means it
            is_own = any(self._reading(expert["down"][0]) for expert in (*self._experts.values(), *self._shared))
            shared_asked = None if is_own else asked
        shared_quantization = self._settle(self._shared, shared_asked) if shared else quantization
        self.config = dataclasses.replace(
            config,
            quantization=quantization,
            shared_quantization="same" if shared_quantization == quantization else shared_quantization,
        )
        self._specs = experts_specs(self.config)

    def expert(self, logical_id: int, shard: Shard) -> dict[str, torch.Tensor]:
        """Its weights are cut to `shard` where they can be read that way. Scales and biases are whole."""
        return self._read(self._specs[0], self._experts[logical_id], shard)

    def shared_expert(self, shard: Shard) -> dict[str, torch.Tensor]:
        return self._read(self._specs[1], self._shared[0], shard)

    def gates(self) -> dict[str, torch.Tensor]:
        """Keywords for `load_weights`. A gate that was quantized is expanded."""
        config, block, columns = self.config, self._block, self.config.counts.num_router_columns
        wanted = {"router": columns} | ({"shared_expert_gate": 1} if config.shared_expert_gate else {})
        self._refuse((block.gates[name] for name in block.gates.keys() - wanted), "the config has no such gate")
        tensors = {}
        for name, rows in wanted.items():
            module = block.gates.get(name) or self._missing("gate" if name == "router" else name)
            stored = Stored(self._files, module, rows, config.hidden_size)
            if reading := self._reading(stored):
                quantization = self._settle([{name: [stored]}], None)
                assert quantization is not None
                packed = reading.decode(stored, quantization)
                tensors[name] = dequantize(quantization, Matrix(1, rows, stored.depth), packed)
            else:
                tensors[name] = stored.read("weight", FLOATS, (rows, stored.depth))
            if name == "router" and config.router.logit_bias:
                tensors["router_bias"] = stored.read("bias", FLOATS, (rows,))
            elif name == "router" and config.router.selection_bias and "bias" in stored and not block.selection_bias:
                tensors["selection_bias"] = stored.read("bias", FLOATS, (rows,))  # DeepSeek's own name for it
            stored.finish()
        name = block.selection_bias or f"{block.prefix}gate.e_score_correction_bias"
        if config.router.selection_bias and "selection_bias" not in tensors:
            tensors["selection_bias"] = self._files.read(name, [(columns,), (1, columns)], FLOATS).flatten()
        elif block.selection_bias:
            raise ValueError(f"{self._files.where(name)} has no place: the config has no selection bias")
        return tensors

    def _routed_experts(self, spec: ExpertsSpec, wanted: set[int]) -> dict[int, _Expert]:
        block, count = self._block, spec.num_local_experts
        if not block.per_expert:
            return {index: self._expert(spec, block.stacked, "experts.", (index, count)) for index in sorted(wanted)}
        self._refuse(block.stacked.values(), "the other experts are stored one by one")
        for index in block.per_expert.keys() - range(count):
            self._refuse(block.per_expert[index].values(), f"the config has {count} experts")
        return {index: self._expert(spec, block.per_expert[index], f"experts.{index}.") for index in sorted(wanted)}

    def _expert(
        self, spec: ExpertsSpec, modules: Projections, prefix: str, stack: tuple[int, int] | None = None
    ) -> _Expert:
        parts, inner, hidden = spec.matrices["gate_up"]
        rows = {"gate_up": parts * inner} if "gate_up" in modules else dict.fromkeys(["gate", "up"][-parts:], inner)
        shapes = {role: (count, hidden) for role, count in rows.items()} | {"down": (hidden, inner)}
        self._refuse((modules[role] for role in modules.keys() - shapes), "the activation has no use for it")
        stored = [
            Stored(self._files, modules.get(role) or self._missing(f"{prefix}{role}_proj"), *shape, stack)
            for role, shape in shapes.items()
        ]
        # Fused parameters lie either way round. One of the two matrices may be square, but only both if ungated.
        if all(s.module.is_parameter and "weight" in s for s in stored) and any(
            s.rows != s.depth and s.shape("weight") == (s.depth, s.rows) for s in stored
        ):
            stored = [dataclasses.replace(s, transposed=True) for s in stored]
        return {"gate_up": stored[:-1], "down": stored[-1:]}

    def _reading(self, stored: Stored) -> Reading | None:
        """None for a dense matrix."""
        if stored.module.tensors.keys() <= {"weight", "bias"} and stored.dtype("weight") in FLOATS:
            return None
        if self._scheme is None:
            raise ValueError(f"{stored.where()} is quantized, but the checkpoint does not describe its quantization")
        return self._scheme.reading(stored.module.name)

    def _settle(self, experts: Iterable[_Expert], asked: str | Quantization | None) -> Quantization | None:
        """The one format of these experts, with what only their tensors tell."""
        matrices = [stored for expert in experts for parts in expert.values() for stored in parts]
        formats = [reading and reading.quantization for reading in map(self._reading, matrices)]
        first, quantization, wanted = matrices[0], formats[0], Quantization.of(asked)
        for stored, other in zip(matrices, formats, strict=True):
            if other != quantization:
                raise ValueError(
                    f"{stored.where()} is {simplest(other) or 'dense'} but {first.module.name} is "
                    f"{simplest(quantization) or 'dense'}; the experts of a layer must share one format"
                )
        if quantization is None:
            if wanted and wanted.static_activations:
                raise ValueError(f"{first.where()} is dense, so it has no input scale for static_activations")
            return wanted
        if "scale_dtype" in quantization.format.options:
            dtypes = {stored.dtype(key) for stored in matrices for key in _SCALE_KEYS if key in stored}
            is_narrow = dtypes in ({torch.bfloat16}, {torch.float16}) and "weight_scale_second" not in first
            quantization = dataclasses.replace(
                quantization,
                scale_dtype=dtypes.pop() if is_narrow else torch.float32,
                group_index=any(is_out_of_order(stored, quantization) for stored in matrices),
            )
        if asked not in (None, quantization.name, quantization, formats[0]):
            raise ValueError(
                f"{first.where()} is already {simplest(formats[0])}, and rounding it again to {asked} would add "
                "to its error; leave quantization out, or start from the dense checkpoint"
            )
        return quantization

    def _read(self, spec: ExpertsSpec, expert: _Expert, shard: Shard) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        for name, matrices in expert.items():
            pieces = [self._read_matrix(spec, self._narrowed(spec, name, stored, shard)) for stored in matrices]
            if len(pieces) < spec.matrices[name].parts:
                pieces = self._split(spec, matrices[0], pieces[0])
            tensors |= {name + suffix: torch.cat([piece[suffix] for piece in pieces]) for suffix in pieces[0]}
            if (scales := tensors.get(f"{name}_input_scale")) is not None:
                if scales.min() != scales.max():
                    warnings.warn("gate and up share an input but not its scale; the larger is used", stacklevel=1)
                tensors[f"{name}_input_scale"] = scales.max()
        return tensors

    def _narrowed(self, spec: ExpertsSpec, name: str, stored: Stored, shard: Shard) -> Stored:
        wanted = None if self._reading(stored) else spec.quantization
        has_wide_scales = wanted and (isinstance(wanted.group_size, str) or wanted.format.weights.scale == "e4m3")
        if shard.is_whole or has_wide_scales:  # which the quantizer finds from all shards
            return stored
        spans = [(shard.start, shard.end)]
        if name == "gate_up" and stored.rows > shard.width:  # both are in this one matrix
            up = shard.width + shard.start, shard.width + shard.end
            spans = [(2 * shard.start, 2 * shard.end)] if self._interleaved else [*spans, up]
        return dataclasses.replace(stored, window=Window(int(name == "down"), spans))

    def _read_matrix(self, spec: ExpertsSpec, stored: Stored) -> dict[str, torch.Tensor]:
        if reading := self._reading(stored):
            assert spec.quantization is not None
            piece = reading.decode(stored, spec.quantization)
        else:
            piece = {"": stored.values("weight", FLOATS, (stored.rows, stored.depth))}
            check_quantizable(stored.where("weight"), piece[""], spec.quantization)
        if spec.bias:
            piece["_bias"] = stored.read("bias", FLOATS, (stored.rows,))
        stored.finish()
        return piece

    def _split(
        self, spec: ExpertsSpec, stored: Stored, fused: dict[str, torch.Tensor]
    ) -> list[dict[str, torch.Tensor]]:
        """Gate and up from one matrix."""
        block_rows = spec.quantization.format.weights.group_rows if spec.quantization and "_scale" in fused else 1
        if block_rows > 1 and (self._interleaved or spec.intermediate_size % block_rows):
            raise ValueError(f"{stored.where()} has blocks that span both gate and up, which is not supported")

        def half(tensor: torch.Tensor, part: int) -> torch.Tensor:
            return tensor[part::2] if self._interleaved else tensor.chunk(2)[part]

        return [{key: half(t, part) if key in _BY_ROW else t for key, t in fused.items()} for part in (0, 1)]

    def _missing(self, module: str) -> Module:
        raise ValueError(f"{self._files.listing}: {self._block.prefix}{module} is missing")

    def _refuse(self, modules: Iterable[Module], reason: str) -> None:
        for module in modules:
            raise ValueError(f"{self._files.where(min(module.tensors.values()))} has no place: {reason}")
