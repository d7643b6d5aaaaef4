"""Do what a command line of ./train or ./generate does, with transformers, peft and tokenizers.

    feature_peers.py train|generate FLAG...

It knows the flags and rows that features.py uses. Weights that do not train are in bf16 if their file is in 16 bits,
or --quantize or --dtype is given, and the processor has bf16 matmuls. Weights that train are in fp32, under
autocast on a GPU or with --dtype.
"""

import argparse
import json
from collections.abc import Iterator
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from measuring import processor_has_bf16, read_lines, sync_files, write_lines

Args = argparse.Namespace
Row = dict[str, Any]
GENERATION_BATCH, SCORING_TOKENS, TOKENIZING_BATCH = 64, 2048, 1000


def parse(words: list[str] | None) -> Args:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=["train", "generate"])
    parser.add_argument("--prompts", "--data", dest="rows", type=Path)
    for kind, flags in [
        (Path, "model tokenizer out"),
        (str, "device dtype optimizer quantize"),
        (int, "threads max-new-tokens top-k steps batch-size save-every lora-rank show-data"),
        (float, "temperature top-p repetition-penalty"),
    ]:
        for flag in flags.split():
            parser.add_argument(f"--{flag}", type=kind)
    for flag in ("from-scratch", "ignore-eos", "prompt-logprobs", "eval-only", "merge"):
        parser.add_argument(f"--{flag}", action="store_true")
    return parser.parse_args(words)


def has_bf16(args: Args) -> bool:
    if args.device == "cuda":
        return torch.cuda.get_device_capability() >= (8, 0)
    return processor_has_bf16()


def narrow_type(args: Args) -> torch.dtype:
    return torch.bfloat16 if has_bf16(args) else torch.float16 if args.device == "cuda" else torch.float32


def load_model(args: Args, trains: bool = False) -> Any:
    adapter = args.model / "adapter_config.json"
    folder = json.loads(adapter.read_text())["base_model_name_or_path"] if adapter.exists() else args.model
    config = transformers.AutoConfig.from_pretrained(folder)
    sees = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    is_narrow = args.device == "cuda" or args.quantize or args.dtype or config.dtype in (torch.bfloat16, torch.float16)
    dtype = narrow_type(args) if is_narrow and not trains else torch.float32
    if args.from_scratch:
        with torch.device(args.device):
            return auto.from_config(config, dtype=dtype)
    model = auto.from_pretrained(folder, dtype=dtype, device_map=args.device)
    if not adapter.exists():
        return model
    from peft import PeftModel

    return PeftModel.from_pretrained(model, args.model).merge_and_unload()


def load_text(args: Args) -> Any:
    """A processor, a tokenizer or None."""
    if (args.model / "processor_config.json").exists():
        return transformers.AutoProcessor.from_pretrained(args.model)
    return args.tokenizer and transformers.AutoTokenizer.from_pretrained(args.tokenizer)


def in_batches(rows: list[Row], size: int) -> list[list[Row]]:
    return [rows[at : at + size] for at in range(0, len(rows), size)]


def collate_images(args: Args, processor: Any, rows: list[Row], side: str) -> Any:
    from PIL import Image

    asks = args.program == "generate"
    chats = [row["messages"][: -1 if asks else None] for row in rows]
    chats = [[first | {"content": "<image>" + first["content"]}, *rest] for first, *rest in chats]
    texts = processor.apply_chat_template(chats, add_generation_prompt=asks)
    images = [[Image.open(args.rows.with_name(name)) for name in row["images"]] for row in rows]
    return processor(text=texts, images=images, padding=True, padding_side=side, return_tensors="pt")


def collate(args: Args, text: Any, rows: list[Row], side: str) -> dict[str, Tensor]:
    if "images" in rows[0]:
        batch = collate_images(args, text, rows, side)
    else:
        ids = [torch.tensor(row["input_ids"]) for row in rows]
        padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-1, padding_side=side)
        batch = {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}
    return {key: value.to(args.device) for key, value in batch.items()}


def with_labels(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


# ---- generate ----


def continuations(args: Args, model: Any, text: Any, rows: list[Row]) -> Iterator[Row]:
    options = {name: vars(args)[name] for name in ("temperature", "top_k", "top_p", "repetition_penalty")}
    options = {name: value for name, value in options.items() if value is not None}
    options |= {"do_sample": bool(args.temperature), "max_new_tokens": args.max_new_tokens, "pad_token_id": 0}
    for part in in_batches(rows, GENERATION_BATCH):
        batch = collate(args, text, part, "left")
        new = model.generate(**batch, **options, eos_token_id=None)[:, -args.max_new_tokens :].tolist()
        answers = text.batch_decode(new) if text else [None] * len(new)
        yield from ({"token_ids": ids, "text": answer} for ids, answer in zip(new, answers, strict=True))


def scores(args: Args, model: Any, rows: list[Row]) -> Iterator[Row]:
    """Of each row's last `scored` tokens, or of all but its first. Logits are made for those alone."""
    for part in in_batches(rows, max(1, SCORING_TOKENS // len(rows[-1]["input_ids"]))):
        batch = collate(args, None, part, "left")
        counts = [row.get("scored", len(row["input_ids"]) - 1) for row in part]
        logits = model(**batch, use_cache=False, logits_to_keep=max(counts) + 1).logits
        for count, ids, row_logits in zip(counts, batch["input_ids"], logits, strict=True):
            losses = F.cross_entropy(row_logits[-count - 1 : -1].float(), ids[-count:], reduction="none")
            yield {"logprobs": (-losses).tolist()}


def choice_rows(text: Any, row: Row) -> list[Row]:
    choices = text(row["choices"])["input_ids"]
    return [{"input_ids": row["input_ids"] + ids, "scored": len(ids)} for ids in choices]


@torch.inference_mode()
def generate(args: Args) -> None:
    """Rows are sorted by length, so that a batch has little padding."""
    model, text, rows = load_model(args).eval(), load_text(args), read_lines(args.rows.read_text())
    if "prompt" in rows[0]:
        prompts = text([row["prompt"] for row in rows])["input_ids"]
        rows = [row | {"input_ids": ids} for row, ids in zip(rows, prompts, strict=True)]
    if "choices" in rows[0]:
        rows = [choice for row in rows for choice in choice_rows(text, row)]
    rows.sort(key=lambda row: len(row.get("input_ids", ())))
    only_scores = args.prompt_logprobs or "scored" in rows[0]
    write_lines(args.out, scores(args, model, rows) if only_scores else continuations(args, model, text, rows))


# ---- train ----


def tokenize(args: Args) -> None:
    """Into a file, as ./train does. Which of a chat's tokens are learned is not worked out here."""
    import numpy

    text = load_text(args)
    with args.rows.with_name("tokens").open("wb") as file:
        for part in in_batches(read_lines(args.rows.read_text()), TOKENIZING_BATCH):
            chats = [row["messages"] for row in part if "messages" in row]
            texts = text.apply_chat_template(chats, tokenize=False) if chats else [row["text"] for row in part]
            encodings = text.backend_tokenizer.encode_batch_fast(texts)
            file.write(numpy.fromiter(chain.from_iterable(each.ids for each in encodings), numpy.int32).tobytes())


@torch.inference_mode()
def evaluate(args: Args) -> None:
    results = scores(args, load_model(args).eval(), read_lines(args.rows.read_text()))
    print(-torch.tensor([score for result in results for score in result["logprobs"]]).mean().item())


def save(model: Any, folder: Path, optimizers: list[Any] | None = None) -> None:
    """Synced, as ./train's files are."""
    model.save_pretrained(folder)
    if optimizers:
        torch.save([optimizer.state_dict() for optimizer in optimizers], folder / "optimizer.pt")
    sync_files(folder)


def make_optimizers(args: Args, model: Any) -> list[Any]:
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    names = [name for name, weight in weights.items() if ".layers." in name and weight.ndim == 2]
    matrices = [weights.pop(name) for name in names if args.optimizer == "muon"]
    adamw = torch.optim.AdamW(weights.values(), lr=2e-5, fused=True)
    return [adamw, torch.optim.Muon(matrices, lr=2e-5, adjust_lr_fn="match_rms_adamw")] if matrices else [adamw]


def model_to_train(args: Args) -> Any:
    model = load_model(args, trains=not args.lora_rank)
    if not args.lora_rank:
        return model.train()
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=args.lora_rank, target_modules="all-linear")).train()


def train(args: Args) -> None:
    model, text = model_to_train(args), load_text(args)
    optimizers = make_optimizers(args, model)
    casts = args.device == "cuda" or bool(args.dtype)
    batches = cycle(in_batches(read_lines(args.rows.read_text()), args.batch_size))
    for step in range(1, args.steps + 1):
        batch = with_labels(collate(args, text, next(batches), "right"))
        with torch.autocast(args.device, narrow_type(args), enabled=casts):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        if args.save_every and step % args.save_every == 0:
            save(model, args.out / f"checkpoint-{step}", optimizers)
    save(model.to(narrow_type(args)) if args.device == "cuda" else model, args.out)


def merge(args: Args) -> None:
    save(load_model(args), args.out)


def main(words: list[str] | None = None) -> None:
    args = parse(words)
    torch.set_num_threads(args.threads)
    of_train = tokenize if args.show_data else evaluate if args.eval_only else merge if args.merge else train
    (generate if args.program == "generate" else of_train)(args)


if __name__ == "__main__":
    main()
