"""`generate`: greedy text from a transformers model whose experts run on a backend."""

import importlib.util
import os
import time
from dataclasses import dataclass
from typing import Any

from moe_backends.checkpoints.files import find_file
from moe_backends.cli.output import note, print_json
from moe_backends.cli.setup import Setup
from moe_backends.integrations.models import load_adapter, load_model


@dataclass(frozen=True)
class Request:
    model: str
    prompt: str
    max_new_tokens: int
    chat: bool
    adapter: str | None


def generate(request: Request, setup: Setup, as_json: bool) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("generate needs transformers: pip install 'transformers>=5.17'")
    if not request.prompt:
        raise ValueError("the prompt is empty")
    tokenizer, model = _load(request, setup)
    backend = ", ".join(sorted({entry.backend for entry in model.moe_report.entries} - {""}))

    from transformers import TextStreamer

    if request.chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": request.prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(request.prompt, return_tensors="pt")
    if not inputs["input_ids"].numel():
        raise ValueError(f"the tokenizer of {request.model} gave no tokens for the prompt; are its files there?")
    streamer = None if as_json else TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    output = model.generate(
        **inputs.to(setup.device), max_new_tokens=request.max_new_tokens, do_sample=False, streamer=streamer
    )
    ids, seconds = output[0, inputs["input_ids"].shape[1] :].tolist(), time.perf_counter() - start
    if as_json:
        text = tokenizer.decode(ids, skip_special_tokens=True)
        print_json(
            {"text": text, "token_ids": ids, "seconds": seconds, "backend": backend, "device": str(setup.device)}
        )
    else:
        note(f"{len(ids)} tokens in {seconds:.1f} s; the experts ran with {backend} on {setup.device}")


def _load(request: Request, setup: Setup) -> tuple[Any, Any]:
    """Return the tokenizer and the model. Only safetensors are read, and no code from the checkpoint is run."""
    config_path = find_file(request.model, "config.json")
    name = str(config_path.parent) if os.path.exists(request.model) else request.model
    if request.adapter is not None:  # report a wrong name before the slow loading of the model
        find_file(request.adapter, "adapter_config.json")
    note(f"loading {name}")  # transformers draws its own progress bars
    quantization = None if setup.quantization == "none" else setup.quantization
    model = load_model(name, setup.device, dtype=setup.dtype, quantization=quantization, backend=setup.backend)
    if not model.can_generate():
        raise ValueError(f"{name} is a {type(model).__name__}, which cannot generate text")
    note(str(model.moe_report))
    if request.adapter is not None:
        load_adapter(model, request.adapter)

    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False), model
    except Exception as error:  # transformers raises many kinds of exception for a bad file
        raise ValueError(f"the tokenizer of {name} could not be loaded: {type(error).__name__}: {error}") from error
