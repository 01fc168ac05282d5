"""`generate`: greedy text from a transformers model whose experts run on a backend."""

import contextlib
import importlib.util
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from moe_backends.checkpoints.files import find_file, read_json
from moe_backends.cli.output import note, print_json, progress
from moe_backends.cli.setup import Setup
from moe_backends.discovery import VARIABLE, current_backend


@dataclass(frozen=True)
class Request:
    model: str
    prompt: str
    max_new_tokens: int
    chat: bool


def generate(request: Request, setup: Setup, as_json: bool) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("generate needs transformers: pip install 'transformers>=5.17'")
    if not request.prompt:
        raise ValueError("the prompt is empty")
    if setup.backend is not None:
        os.environ[VARIABLE] = setup.backend  # transformers has no argument to pass it by
    backend = current_backend(setup.device).name
    tokenizer, model = _load(request.model, setup)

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
        note(f"{len(ids)} tokens in {seconds:.1f} s; experts by {backend} on {setup.device}")


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """transformers meets a bad file with an exception of any kind."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{what} could not be loaded: {type(error).__name__}: {error}") from error


def _load(name: str, setup: Setup) -> tuple[Any, Any]:
    """Reads safetensors only, and runs no code from the checkpoint."""
    config_path = find_file(name, "config.json")
    if read_json(config_path).get("quantization_config"):
        raise ValueError(f"{name} is quantized, and generate runs only dense models")
    name = str(config_path.parent) if os.path.exists(name) else name

    with progress(f"reading the configuration of {name}"):
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        from moe_backends.integrations.transformers import NAME

        with _reading(f"the configuration of {name}"):
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            with torch.device("meta"):  # finds out before the weights are downloaded
                skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    if not any(hasattr(module, "has_gate") and hasattr(module, "down_proj") for module in skeleton.modules()):
        raise ValueError(f"{name} ({config.model_type}) has no experts that transformers lets another package run")

    note(f"loading {name}")  # transformers draws its own progress bars
    with _reading(f"the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    with _reading(f"the weights of {name}"):
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=setup.dtype or "auto",
            experts_implementation=NAME,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if report["missing_keys"]:  # transformers would fill them with random values
        raise ValueError(f"the weights of {name} lack {', '.join(sorted(report['missing_keys'])[:3])}")
    return tokenizer, model.to(setup.device)
