"""Generate from a model with Qwen3-30B-A3B's dimensions and random weights, under a cap on GPU memory.

    python -m benchmarks.offload_model write FOLDER [--layers 48]   # a w4a16 checkpoint of 18 GB
    python -m benchmarks.offload_model ours FOLDER [--gib 8]        # load_model(offload="auto")
    python -m benchmarks.offload_model compare FOLDER               # its logits beside a fully resident model's
    python -m benchmarks.offload_model stock FOLDER                 # bfloat16 with Accelerate's offload; 61 GB of RAM

All layers have the same weights, in memory of their own, except for their routers. Tokens a second are taken from the
difference between two lengths, which leaves out the prefill. Commands that run at once are timed in turn.
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

import moe_backends as mb
from benchmarks.model import PROMPT, SIZES
from benchmarks.turns import taking_turns

_FIRST = "model.layers.0."
_TOY = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 16, "vocab_size": 512}


def one_layer(config: Any, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.Qwen3MoeConfig(**{name: getattr(config, name) for name in SIZES}, num_hidden_layers=1)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.get_input_embeddings().weight.normal_()  # as in `benchmarks.model`
    return model


def write(options: argparse.Namespace) -> None:
    folder, layers = options.folder, range(options.layers)
    model = one_layer(argparse.Namespace(**SIZES | (_TOY if options.toy else {})), options.device)
    mb.accelerate(model, "w4a16")
    with tempfile.TemporaryDirectory() as small:
        model.save_pretrained(small)
        config = json.loads(Path(small, "config.json").read_text())
        tensors = {name: t for path in Path(small).glob("*.safetensors") for name, t in load_file(path).items()}
    shards = {"others": {name: tensor for name, tensor in tensors.items() if not name.startswith(_FIRST)}}
    first = {name.removeprefix(_FIRST): tensor for name, tensor in tensors.items() if name.startswith(_FIRST)}
    for number in layers:
        own = first | {"mlp.gate.weight": torch.randn_like(first["mlp.gate.weight"]) / 64}
        shards[f"layer-{number}"] = {f"model.layers.{number}.{name}": tensor for name, tensor in own.items()}
    folder.mkdir(parents=True)
    for name, shard in shards.items():
        save_file(shard, folder / f"{name}.safetensors")
    index = {key: f"{name}.safetensors" for name, shard in shards.items() for key in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    scheme = config["quantization_config"]
    for group in scheme["config_groups"].values():
        group["targets"] = [pattern.replace("(?:0)", r"\d+") for pattern in group["targets"]]
    scheme["ignore"] = sorted({name.replace(_FIRST, f"model.layers.{n}.") for name in scheme["ignore"] for n in layers})
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": options.layers}))


def prompt_for(model: Any, device: str, length: int = PROMPT) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator()).to(device)


def generator(model: Any, device: str, **keywords: Any) -> Callable[[int], float]:
    """Return a function that generates a number of tokens, and gives the seconds that it took."""

    def seconds(count: int) -> float:
        prompt, start = prompt_for(model, device), time.perf_counter()
        model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, **keywords).tolist()
        return time.perf_counter() - start

    return seconds


def report(name: str, seconds: Callable[[int], float], short: int, long: int, rounds: int) -> None:
    first, second = (min(seconds(count) for _ in range(rounds)) for count in (short, long))
    gpu = torch.cuda.max_memory_reserved() / 2**30
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    peaks = f"peaks of {gpu:.2f} GiB on the GPU and {host:.1f} GiB on the host, mapped files included"
    print(f"{name}: {(long - short) / (second - first):.2f} tokens a second; {peaks}", flush=True)


def load(options: argparse.Namespace) -> Any:
    start = time.perf_counter()
    model = mb.load_model(options.folder, options.device, offload="auto", max_memory={0: int(options.gib * 2**30)})
    print(f"{model.moe_report}\nloaded in {time.perf_counter() - start:.0f} s", flush=True)
    return model


def cap(options: argparse.Namespace) -> None:
    if options.device != "cpu":
        torch.cuda.set_per_process_memory_fraction(options.gib * 2**30 / torch.cuda.mem_get_info()[1])


def ours(options: argparse.Namespace, wait_for_turn: Callable[[], None]) -> None:
    cap(options)
    model = load(options)
    ways = {"eager": generator(model, options.device)}
    if options.compile:
        ways["compiled"] = generator(model, options.device, cache_implementation="static")
    for name, seconds in ways.items():
        print(f"{name}: the first 72 tokens took {seconds(72):.0f} s", flush=True)
    wait_for_turn()
    for name, seconds in reversed(ways.items()):
        report(name, seconds, 8, 72, 2)
    if not options.toy:
        start, prompt = time.perf_counter(), prompt_for(model, options.device, 8192)
        model(prompt, logits_to_keep=1).logits.tolist()
        peak = torch.cuda.max_memory_reserved() / 2**30
        print(f"a first prefill of 8192 tokens: {time.perf_counter() - start:.2f} s, with a peak of {peak:.2f} GiB")


def compare(options: argparse.Namespace, wait_for_turn: Callable[[], None]) -> None:
    """Rounding can flip a near tie between two experts, so both models use the resident model's routes."""
    model, resident = load(options), mb.load_model(options.folder, options.device)
    for when in ("before", "after"):
        for length in (4, 1024):
            prompt = prompt_for(model, options.device, length)
            with mb.record_routes(resident) as routes:
                want = resident(prompt).logits
            with mb.replay_routes(model, {name: calls[0].ids for name, calls in routes.items()}):
                error = mb.reference.relative_error(model(prompt).logits, want)
            free = mb.reference.relative_error(model(prompt).logits, want)
            print(f"{length} tokens {when} a swap: relative error {error:.1e}, or {free:.1e} with its own routes")
        mb.update_residents(model)


def stock(options: argparse.Namespace, wait_for_turn: Callable[[], None]) -> None:
    import accelerate

    cap(options)
    config = transformers.AutoConfig.from_pretrained(options.folder)
    del config.quantization_config
    small = one_layer(config, options.device).cpu().state_dict()
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    sources = {key: _FIRST + key.split(".", 3)[3] if ".layers." in key else key for key in model.state_dict()}
    model.load_state_dict({key: small[source].clone() for key, source in sources.items()}, assign=True)
    if options.device != "cpu":
        limits = {0: int((options.gib - 1) * 2**30), "cpu": "1000GiB"}  # one GiB is left for activations
        places = accelerate.infer_auto_device_map(model, limits, list(model._no_split_modules))
        accelerate.dispatch_model(model, places)
    (seconds := generator(model, options.device))(1)
    wait_for_turn()
    report("stock", seconds, 1, 2, 1)


@torch.no_grad()
def main() -> None:
    commands = {command.__name__: command for command in (ours, compare, stock)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["write", *commands])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--gib", type=float, default=8)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="with a static cache")
    parser.add_argument("--toy", action="store_true", help="use a tiny model, to try this script on a CPU")
    options = parser.parse_args()
    options.device = "cpu" if options.toy else "cuda"
    if options.command == "write":
        write(options)
        return
    with taking_turns(3600) as wait_for_turn:
        commands[options.command](options, wait_for_turn)


if __name__ == "__main__":
    main()
