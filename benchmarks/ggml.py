"""An MoE layer in ggml, llama.cpp's kernel library, built as llama.cpp builds it and called through ctypes."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch  # loaded before ggml, so that both use torch's OpenMP library

import moe_backends as mb

TYPES = {"f32": 0, "q4_0": 2, "q8_0": 8, "i32": 26, "bf16": 30, "mxfp4": 39}
_Init = type(
    "Init",
    (ctypes.Structure,),
    {"_fields_": [("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool)]},
)


class Weight(NamedTuple):
    tensor: int
    buffer: int


class Ggml:
    """`ggml.add(...)` calls `ggml_add`. Integers and pointers travel as 64-bit words, and a tensor as its address."""

    def __init__(self, folder: Path, variant: str, threads: int) -> None:
        ctypes.CDLL(str(folder / "libggml-base.so"))
        builds = [ctypes.CDLL(str(path)) for path in folder.glob(f"libggml-cpu*{variant}.so")]
        self.library = max(builds, key=lambda build: getattr(build, "ggml_backend_score", int)())
        logger = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)
        self.log = logger(lambda level, text: print(text.decode()) if level > 2 else None)  # warnings and errors
        self.log_set(self.log, None)
        self.cpu, plain = self.backend_cpu_init(), self.backend_cpu_buffer_type()
        self.backend_cpu_set_n_threads(self.cpu, threads)
        self.device, self.allocator = self.backend_get_device(self.cpu), self.gallocr_new(plain)
        finder = self.backend_reg_get_proc_address(self.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(finder)(self.device)
        self.buffer_types = [*iter(iter(extras).__next__, None), plain]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def word(value: Any) -> Any:
            value = value.data_ptr() if isinstance(value, torch.Tensor) else value
            return ctypes.c_int64(value) if isinstance(value, int) else value

        function = self.library[name if name.startswith("dequantize") else f"ggml_{name}"]
        function.restype = ctypes.c_char_p if name.endswith("_name") else ctypes.c_int64
        if "supports" in name:
            function.restype = ctypes.c_bool
        return lambda *arguments: function(*map(word, arguments))

    def quantize(self, kind: str, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the bytes of float32 `rows` in ggml's type `kind`, and the values that they stand for."""
        packed = torch.empty(len(rows), self.row_size(TYPES[kind], rows.shape[1]), dtype=torch.uint8)
        self.quantize_chunk(TYPES[kind], rows, packed, 0, *rows.shape, None)
        expand = getattr(self, "bf16_to_fp32_row" if kind == "bf16" else f"dequantize_row_{kind}")
        expand(packed, rounded := torch.empty_like(rows), rows.numel())
        return packed, rounded

    def upload(self, kind: str, experts: torch.Tensor, depth: int) -> Weight:
        """Copy a matrix of all experts to the first type of buffer that supports `mul_mat_id`, which may repack it."""
        for buffer_type in self.buffer_types:
            context = self.init(_Init(2**14, None, True))
            tensor = self.new_tensor_3d(context, TYPES[kind], depth, experts.shape[1], len(experts))
            buffer = self.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
            rows = self.new_tensor_3d(context, TYPES["f32"], depth, 8, 512)
            ids = self.new_tensor_2d(context, TYPES["i32"], 8, 512)
            if self.backend_dev_supports_op(self.device, self.mul_mat_id(context, tensor, rows, ids)):
                self.backend_tensor_set(tensor, experts.contiguous(), 0, experts.numel())
                return Weight(tensor, buffer)
            self.backend_buffer_free(buffer)
        raise RuntimeError(f"no type of buffer takes {kind}")

    def run(
        self, weights: Sequence[Weight], x: torch.Tensor, routes: mb.LogicalRoutes, timed: Callable[..., Any]
    ) -> tuple[float, torch.Tensor]:
        """Return the seconds that `timed` gives for computing the graph, which is built beforehand, and the output."""
        (gate, up, down), (tokens, hidden), top_k = (each.tensor for each in weights), x.shape, routes.ids.shape[1]
        context = self.init(_Init(2**20, None, True))
        sizes = ("f32", hidden, 1, tokens), ("i32", top_k, tokens, 1), ("f32", 1, top_k, tokens)
        rows, ids, factors = inputs = [self.new_tensor_3d(context, TYPES[kind], *size) for kind, *size in sizes]
        rows = self.swiglu_split(context, *(self.mul_mat_id(context, each, rows, ids) for each in (gate, up)))
        rows = self.mul(context, self.mul_mat_id(context, down, rows, ids), factors)
        terms = [self.view_2d(context, rows, hidden, tokens, 4 * hidden * top_k, 4 * hidden * k) for k in range(top_k)]
        total = functools.reduce(functools.partial(self.add, context), terms)
        for tensor in inputs:
            self.set_input(tensor)
        self.build_forward_expand(graph := self.new_graph(context), total)
        self.gallocr_alloc_graph(self.allocator, graph)
        for tensor, values in zip(inputs, (x.float(), routes.ids, routes.weights), strict=True):
            self.backend_tensor_set(tensor, values, 0, values.nbytes)
        seconds, _ = timed(self.backend_graph_compute, self.cpu, graph)
        self.backend_tensor_get(total, y := torch.empty(tokens, hidden), 0, y.nbytes)
        self.free(context)
        return seconds, y
