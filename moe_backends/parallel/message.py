"""Tokens and their routes as one row of bytes each, so that one collective carries them all."""

import torch

from moe_backends.quantization.formats import QuantArgs
from moe_backends.quantization.quantizer import pack_inputs, unpack_inputs
from moe_backends.routes import PhysicalRoutes


class Message:
    """`rows` is uint8 [T, bytes]. With `quant`, tokens are sent quantized, unless adapters need them unquantized."""

    def __init__(self, x: torch.Tensor, routes: PhysicalRoutes, quant: QuantArgs | None) -> None:
        self._has_adapters, self._hidden, self._dtype = routes.adapters is not None, x.shape[1], x.dtype
        self._quant = quant = None if self._has_adapters else quant
        ids = routes.ids.int()
        if routes.adapters is not None:
            ids = torch.cat([ids, routes.adapters[:, None]], 1)
        fields = [ids, routes.weights, *(pack_inputs(quant, x) if quant else [x])]
        self._layout = [(field.shape[1], field.dtype) for field in fields]
        octets = [_flat(field).view(torch.uint8).view(len(x), field.shape[1] * field.itemsize) for field in fields]
        self.rows = torch.cat(octets, 1)

    def read(self, rows: torch.Tensor) -> tuple[torch.Tensor, PhysicalRoutes]:
        """Return the tokens and the routes in `rows`, which have this message's layout."""
        pieces = rows.split([width * dtype.itemsize for width, dtype in self._layout], 1)
        ids, weights, *tokens = (
            _flat(piece).view(dtype).view(len(rows), width)
            for piece, (width, dtype) in zip(pieces, self._layout, strict=True)
        )
        x = unpack_inputs(self._quant, tokens[0], tokens[1], self._hidden).to(self._dtype) if self._quant else tokens[0]
        if self._has_adapters:
            return x, PhysicalRoutes(ids[:, :-1], weights, ids[:, -1])
        return x, PhysicalRoutes(ids, weights)


def _flat(rows: torch.Tensor) -> torch.Tensor:
    """Flatten so that a view as another dtype works. One row is cloned: torch calls it contiguous at any offset."""
    return (rows.contiguous() if len(rows) > 1 else rows.clone(memory_format=torch.contiguous_format)).view(-1)
