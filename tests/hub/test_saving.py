"""What --out holds loads in transformers unchanged, and is the trained model that ./generate sees."""

import re
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel

from support import (
    REAL_MODELS,
    ROOT,
    SAMPLE,
    Row,
    download,
    generate,
    load,
    load_with_report,
    parse_lines,
    reference_logprobs,
    tap,
    text_dumps,
    train,
)

TEXT = "One morning, Anna walked to the café.\n  She had 12 apples 🍎"
FEW_STEPS = ["--steps", 2, "--lr", 1e-4, "--warmup-steps", 0]
SHORT_WINDOWS = ["--batch-size", 2, "--seq-len", 32]


def check_model(what: str, out: Path, prompt: Row) -> tuple[PreTrainedModel, list[int]]:
    """Gives the model as transformers loads it, and our ids for the prompt."""
    model, report = load_with_report(out)
    tap.equal({kind: keys for kind, keys in report.items() if keys}, {}, f"{what}: no missing or unexpected keys")
    rope = getattr(model.config, "rope_parameters", None) or {}
    new_tokens = 1 if rope.get("rope_type") in ("dynamic", "longrope") else 4  # with which each has its own frequencies
    (answer,) = generate(out, [prompt], "--max-new-tokens", new_tokens, "--ignore-eos", "--prompt-logprobs")
    want = reference_logprobs(model, answer["prompt_ids"] + answer["token_ids"])
    tap.close(answer["prompt_logprobs"][1:] + answer["logprobs"], want, f"{what}: transformers gives our logprobs")
    return model, answer["prompt_ids"]


def generation_settings(folder: Path) -> Row:
    settings: Row = GenerationConfig.from_pretrained(folder).to_dict()
    return settings


def check_descent(what: str, tuned: PreTrainedModel, source: Path, out: Path) -> None:
    """Two small steps move every matrix a little. One that was transposed or swapped would be far away."""
    before = dict(load(source).named_parameters())
    with torch.no_grad():
        moves = {name: float((now - before[name]).abs().max()) for name, now in tuned.named_parameters()}
    limits = {
        name: 0 if re.search("vision|audio|projector", name) else 1e-3 for name in moves
    }  # a wrapper's other parts
    stuck = {name for name, move in moves.items() if move == 0 and limits[name] and before[name].ndim > 1}
    wrong = {name: move for name, move in moves.items() if move > limits[name] or name in stuck}
    tap.equal(wrong, {}, f"{what}: the weights have moved, and only a little")
    if (source / "generation_config.json").exists():
        tap.equal(generation_settings(out), generation_settings(source), f"{what}: the generation config is kept")
    else:
        tap.equal(generation_settings(out)["eos_token_id"], tuned.config.eos_token_id, f"{what}: EOS is the config's")


def check_real_model(name: str, out: Path) -> None:
    source = download(name)
    train(source, SAMPLE, out, *FEW_STEPS, *SHORT_WINDOWS)
    model, ids = check_model(name, out, {"prompt": TEXT})
    check_descent(name, model, source, out)
    saved, original = (AutoTokenizer.from_pretrained(folder) for folder in (out, source))
    tap.equal(ids, generate(source, [{"prompt": TEXT}], "--max-new-tokens", 0)[0]["prompt_ids"], f"{name}: our ids")
    tap.equal(saved.encode(TEXT), original.encode(TEXT), f"{name}: transformers' ids")
    for setting in ("special_tokens_map", "chat_template"):
        tap.equal(getattr(saved, setting), getattr(original, setting), f"{name}: the {setting} is kept")


def check_dump(source: Path, out: Path) -> None:
    train(source, source / "rows.jsonl", out, *FEW_STEPS)
    model, _ = check_model(source.name, out, parse_lines((source / "prompts.jsonl").read_text())[-1])
    check_descent(source.name, model, source, out)


def check_byte_tokenizer(out: Path) -> None:
    train(ROOT / "data/samples/demo", SAMPLE, out, "--from-scratch", *FEW_STEPS, *SHORT_WINDOWS)
    model, ids = check_model("bytes", out, {"prompt": TEXT})
    tokenizer = AutoTokenizer.from_pretrained(out)
    tap.equal(len(ids), len(TEXT.encode()), "bytes: a token for each byte")
    tap.equal(tokenizer.encode(TEXT), ids, "bytes: transformers gives our ids")
    tap.equal(tokenizer.decode(ids), TEXT, "bytes: they decode to the text")
    ends = [tokenizer.eos_token_id, model.config.eos_token_id, generation_settings(out)["eos_token_id"]]
    tap.equal(ends, [256] * 3, "bytes: the tokenizer and both configs agree on EOS")


for model_name in REAL_MODELS:
    with tempfile.TemporaryDirectory() as scratch:
        check_real_model(model_name, Path(scratch) / "out")
with tempfile.TemporaryDirectory() as scratch:
    for dump in text_dumps():
        check_dump(dump, Path(scratch) / dump.name)
    check_byte_tokenizer(Path(scratch) / "bytes")
tap.done()
