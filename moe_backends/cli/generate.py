"""`generate`: text from a transformers model whose experts run on a backend."""

import importlib.util
import os
import time
from dataclasses import dataclass
from typing import Any

import torch

from moe_backends.base.devices import resolve_device
from moe_backends.checkpoints.files import find_file
from moe_backends.cli.device_map import DeviceMap
from moe_backends.cli.output import complain, note, print_json
from moe_backends.cli.sampling import Sampling
from moe_backends.cli.setup import Setup
from moe_backends.integrations.models import load_adapter, load_model


@dataclass(frozen=True)
class Request:
    model: str
    prompt: str
    max_new_tokens: int
    chat: bool
    adapter: str | None
    sampling: Sampling
    devices: DeviceMap
    requantize: bool


def generate(request: Request, setup: Setup, as_json: bool) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("generate needs transformers: pip install 'transformers>=5.17'")
    if not request.prompt:
        raise ValueError("the prompt is empty")
    if request.requantize and setup.quantization in (None, "none"):
        raise ValueError("--requantize needs a --quantization to convert to")
    if request.sampling.seed is not None and request.sampling.is_greedy:
        complain("warning", "--seed has no effect on greedy decoding; pass a --temperature above 0 to sample")
    tokenizer, model = _load(request, setup)
    devices = _devices(model)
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
    keywords = request.sampling.keywords(model.generation_config)
    if request.sampling.seed is not None:
        torch.manual_seed(request.sampling.seed)
    start = time.perf_counter()
    try:
        output = model.generate(
            **inputs.to(devices[0]), max_new_tokens=request.max_new_tokens, streamer=streamer, **keywords
        )
    except KeyboardInterrupt:  # Typer exits with 130 and no traceback
        if streamer is not None:
            streamer.end()  # prints the text that it was holding back, and ends the line
        raise
    ids, seconds = output[0, inputs["input_ids"].shape[1] :].tolist(), time.perf_counter() - start
    if as_json:
        text = tokenizer.decode(ids, skip_special_tokens=True)
        print_json({"text": text, "token_ids": ids, "seconds": seconds, "backend": backend, "device": str(devices[0])})
    else:
        note(f"{len(ids)} tokens in {seconds:.1f} s; the experts ran with {backend} on {', '.join(map(str, devices))}")


def _devices(model: Any) -> list[torch.device]:
    """Return the devices that compute. Offloaded modules run on the first accelerator, if the model uses one."""
    places = getattr(model, "hf_device_map", {"": model.device}).values()
    accelerators = dict.fromkeys(resolve_device(place) for place in places if str(place) not in ("cpu", "disk", "meta"))
    return list(accelerators) or [torch.device("cpu")]


def _load(request: Request, setup: Setup) -> tuple[Any, Any]:
    """Return the tokenizer and the model. Only safetensors are read, and no code from the checkpoint is run."""
    config_path = find_file(request.model, "config.json")
    name = str(config_path.parent) if os.path.exists(request.model) else request.model
    if request.adapter is not None:  # report a wrong name before the slow loading of the model
        find_file(request.adapter, "adapter_config.json")
    note(f"loading {name}")  # transformers draws its own progress bars
    quantization = None if setup.quantization == "none" else setup.quantization
    model = load_model(
        name,
        setup.device if request.devices.device_map is None else None,
        dtype=setup.dtype,
        quantization=quantization,
        backend=setup.backend,
        requantize=request.requantize,
        device_map=request.devices.device_map,
        max_memory=request.devices.max_memory,
        offload_folder=request.devices.offload_folder,
    )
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
