"""`generate`: text from a transformers model whose experts run on a backend."""

import contextlib
import importlib.util
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moe_backends.base.checks import check_int
from moe_backends.base.devices import resolve_device
from moe_backends.base.limits import MAX_LISTING_MIB, MAX_TOKENS
from moe_backends.base.scratch import scratch_folder
from moe_backends.base.storage import as_utf8, output_folder, read_any_json, user_path
from moe_backends.checkpoints.files import TEXT_FILES, find_file, locate
from moe_backends.checkpoints.hub import HubModel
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
    static_cache: bool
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
    check_int("--max-new-tokens", request.max_new_tokens, 1, MAX_TOKENS)
    with _offload_folder(request.devices.offload_folder) as offload_folder:
        model = _load_model(request, setup, offload_folder)
        _generate(request, _load_tokenizer(request.model), model, as_json)


@contextlib.contextmanager
def _offload_folder(given: Path | None) -> Iterator[Path | None]:
    """Yield a subfolder for this run alone, because offloaded weights are of no use once it has ended."""
    if given is None:
        yield None
        return
    with output_folder(parent := user_path(given)), scratch_folder(parent) as folder:
        yield folder


def _generate(request: Request, tokenizer: Any, model: Any, as_json: bool) -> None:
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
    if request.static_cache:
        keywords["cache_implementation"] = "static"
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
        where = f"the {backend} backend on {', '.join(map(str, devices))}"
        note(f"{len(ids)} tokens in {seconds:.1f} s; the experts ran with {where}")


def _devices(model: Any) -> list[torch.device]:
    """Return the devices that compute. Offloaded modules run on the first accelerator, if the model uses one."""
    places = getattr(model, "hf_device_map", {"": model.device}).values()
    accelerators = dict.fromkeys(resolve_device(place) for place in places if str(place) not in ("cpu", "disk", "meta"))
    return list(accelerators) or [torch.device("cpu")]


def _load_model(request: Request, setup: Setup, offload_folder: Path | None) -> Any:
    """Return the model with its adapter. Only safetensors are read, and no code from the checkpoint is run."""
    name = request.model
    find_file(name, "config.json")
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
        offload=request.devices.offload,
        device_map=request.devices.device_map,
        max_memory=request.devices.max_memory,
        offload_folder=offload_folder,
    )
    if not model.can_generate():
        raise ValueError(f"{name} is a {type(model).__name__}, which cannot generate text")
    note(str(model.moe_report))
    if request.adapter is not None:
        load_adapter(model, request.adapter)
    return model


def _load_tokenizer(name: str) -> Any:
    if isinstance(locate(name), HubModel):
        return _open_tokenizer(name, name)
    folder = find_file(name, "config.json").parent
    texts = [path for path in folder.iterdir() if TEXT_FILES.fullmatch(path.name)]
    with as_utf8(folder, [path.name for path in texts]) as readable:
        try:
            return _open_tokenizer(name, str(readable))
        except ValueError:
            for path in texts:  # transformers does not say which file is not valid JSON
                if path.suffix == ".json":
                    read_any_json(path, MAX_LISTING_MIB)
            raise


def _open_tokenizer(name: str, source: str) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds of exception for a bad file
        raise ValueError(f"the tokenizer of {name} could not be loaded: {type(error).__name__}: {error}") from error
    if not isinstance(length := tokenizer.model_max_length, int | float):
        raise ValueError(f"{name}: model_max_length in tokenizer_config.json must be a number, got {length!r}")
    return tokenizer
