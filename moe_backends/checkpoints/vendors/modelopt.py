"""NVIDIA's Model Optimizer. With `MIXED_PRECISION`, `quantized_layers` gives each module an algorithm of its own."""

from moe_backends.base.checks import check_choice
from moe_backends.checkpoints import decoders
from moe_backends.checkpoints.module_format import ModuleFormat, Settings
from moe_backends.checkpoints.names import portable_name
from moe_backends.quantization.formats import Quantization

_ALGORITHMS = {
    "FP8": ModuleFormat(Quantization("w8a8-fp8", static_activations=True), decoders.float_scaled),
    "FP8_PER_CHANNEL_PER_TOKEN": ModuleFormat(Quantization("w8a8-fp8"), decoders.float_scaled),
    "FP8_PB_WO": ModuleFormat(Quantization("fp8-block"), decoders.float_scaled),
    "FP8_BLOCK_SCALES": ModuleFormat(Quantization("fp8-block"), decoders.float_scaled),
    "MXFP8": ModuleFormat(Quantization("mxfp8"), decoders.microscaled),
    "NVFP4": ModuleFormat(Quantization("nvfp4"), decoders.nvfp4),
    "W4A16_NVFP4": ModuleFormat(Quantization("nvfp4"), decoders.nvfp4),
}


def format_of(settings: Settings, module: str) -> ModuleFormat | None:
    entry = settings.get("quantization", settings)  # hf_quant_config.json nests its settings
    if str(entry["quant_algo"]).upper() == "MIXED_PRECISION":
        entries = settings.memo("entries", lambda: {portable_name(k): v for k, v in entry["quantized_layers"].items()})
        parts = portable_name(module).split(".")
        names = (".".join(parts[:count]) for count in range(len(parts), 0, -1))  # the module, then its parents
        if (entry := next((entries[name] for name in names if name in entries), None)) is None:
            return None
    algorithm = str(entry["quant_algo"]).upper()
    check_choice("quant_algo", algorithm, _ALGORITHMS)
    return _ALGORITHMS[algorithm]
