"""The checkpoints of `tests.support.engines`, each with vLLM's config object."""

from vllm.model_executor.layers.quantization import get_quantization_config

from tests.support import engines


def quant_config(entry):
    """Return vLLM's config object for the `quantization_config` entry of a config.json."""
    return entry and get_quantization_config(entry["quant_method"]).from_config(dict(entry))


def checkpoint(config, name="dense"):
    stored = engines.checkpoint(config, name)
    return stored._replace(quant_config=quant_config(stored.quant_config))
