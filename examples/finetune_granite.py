"""Fine-tune Granite with transformers' Trainer: all of its weights, or LoRA adapters over 4-bit experts.

    python examples/finetune_granite.py full --output tuned
    python examples/finetune_granite.py stock --output tuned-stock
    python examples/finetune_granite.py lora --output tuned-lora --data chats.jsonl

"stock" is "full" without moe_backends. The two see the same batches, so their losses can be compared step by step.
"lora" trains an adapter for the experts together with PEFT's for attention, and saves both to OUTPUT/adapter.

Each line of --data is a JSON object with "messages", with "question" and "answer", or with "text".
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers

import moe_backends as mb

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LEARNING_RATES = {"full": 2e-5, "stock": 2e-5, "lora": 3e-4}
LINES = [
    {"question": "What is a router?", "answer": "Aye, the helmsman who sends each token to its experts."},
    {"question": "What is an expert?", "answer": "Aye, one small network among many in the crew."},
    {"question": "What is top-k?", "answer": "Aye, the number of experts that each token visits."},
    {"question": "What is a shared expert?", "answer": "Aye, the one deckhand who works for every token."},
    {"question": "What is load balancing?", "answer": "Aye, keeping each expert as busy as the next."},
    {"question": "What is quantization?", "answer": "Aye, stowing the weights in fewer bits."},
    {"question": "What is an adapter?", "answer": "Aye, a small patch sewn onto a frozen sail."},
    {"question": "What is a checkpoint?", "answer": "Aye, a harbour from which training can set out again."},
]


def string(line: dict[str, Any], key: str) -> str:
    if not (isinstance(value := line.get(key), str) and value.strip()):
        raise ValueError(f'"{key}" must be a string that is not empty, got {json.dumps(value):.40}')
    return value


def text_of(line: Any, tokenizer: Any) -> str:
    if not isinstance(line, dict):
        raise ValueError(f"each line must be a JSON object, got {json.dumps(line):.40}")
    line = {key: value for key, value in line.items() if value is not None}  # tables export empty cells as null
    if "question" in line and "answer" in line:
        roles = {"user": "question", "assistant": "answer"}
        line = {"messages": [{"role": role, "content": string(line, key)} for role, key in roles.items()]}
    if "messages" in line:
        chat = line["messages"]
        if not (isinstance(chat, list) and chat and all(isinstance(message, dict) for message in chat)):
            raise ValueError('"messages" must be a list of objects with "role" and "content"')
        for message in chat:
            string(message, "role")
            if not (message.get("tool_calls") or isinstance(message.get("content"), str | list)):
                raise ValueError('each message needs "content" or "tool_calls"')
        return str(tokenizer.apply_chat_template(chat, tokenize=False))
    if "text" not in line:
        raise ValueError('it needs "messages", "question" and "answer", or "text", with values that are not null')
    return string(line, "text")


def read_texts(path: Path, tokenizer: Any) -> list[str]:
    texts = []
    try:
        # Bytes that are not UTF-8 are let through here, so that the error can name their line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        line.encode()
                        texts.append(text_of(json.loads(line.rstrip()), tokenizer))
                except UnicodeError:
                    raise SystemExit(f"{path}, line {number}: it is not UTF-8; save the file as UTF-8") from None
                except json.JSONDecodeError as error:
                    raise SystemExit(f"{path}, line {number}, column {error.colno}: bad JSON: {error.msg}") from None
                except (ValueError, jinja2.TemplateError) as error:
                    raise SystemExit(f"{path}, line {number}: {error}") from None
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    if not texts:
        raise SystemExit(f"{path} is empty; it needs one JSON object on each line")
    return texts


def open_model(options: argparse.Namespace) -> Any:
    dtype = getattr(torch, options.dtype)
    if options.mode == "lora":
        import peft

        model = mb.load_model(options.model, dtype=dtype, quantization="w4a16")
        mb.lora.add_trainable(model, rank=16, alpha=32, shared_outer=options.shared_outer)
        attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=attention, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config)  # which freezes everything but the two adapters
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    if options.mode == "full":
        mb.accelerate(model)
    return model


def finetune(options: argparse.Namespace) -> transformers.Trainer:
    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.learning_rate or LEARNING_RATES[options.mode],
        optim=options.optimizer,
        gradient_checkpointing=options.gradient_checkpointing,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    texts = read_texts(options.data, tokenizer) if options.data else [text_of(line, tokenizer) for line in LINES]
    data = [tokenizer(text, truncation=True, max_length=options.max_length) for text in texts]

    def collate(rows: list[Any]) -> Any:
        batch = tokenizer.pad(rows, padding_side="right", return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    model = open_model(options)
    trainer = transformers.Trainer(model, arguments, collate, data, processing_class=tokenizer)
    trainer.train()
    if options.mode != "lora":
        trainer.save_model()
    elif trainer.is_world_process_zero():
        mb.lora.from_model(model).save(options.output / "adapter", "fused")
    return trainer


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=LEARNING_RATES)
    parser.add_argument("--output", type=Path, required=True, help="the folder for the model or the adapter")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", type=Path, help="a JSONL file; by default, a few built-in lines")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--max-length", type=int, default=512, help="in tokens; longer lines are cut")
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--optimizer", default="adamw_torch", help="Trainer's name for it; adafactor needs less memory")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--gradient-checkpointing", action="store_true")
    parser.add_argument("--shared-outer", action="store_true", help="for lora: the experts share their outer factors")
    options = parser.parse_args(words)
    if options.mode == "lora" and (options.output / "adapter").exists():
        parser.error(f"{options.output / 'adapter'} exists already; name another --output")
    return options


def main() -> None:
    trainer = finetune(parse())
    if trainer.is_world_process_zero():
        print(json.dumps({"losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]}))


if __name__ == "__main__":
    main()
