"""Adapters that peft makes run, train and merge here as they do there, and what we save loads there whole."""

import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, PreTrainedModel

from support import ROOT, Row, generate, load, load_with_report, reference_logprobs, run, tap, train

sys.path.append(str(ROOT / "scripts/fixtures"))

import vision_reference
from dump_vision import DUMPS

MODELS = ROOT / "tests/dumps/models"
IDS = [5, 9, 0, 7, 3, 9, 8, 60, 7, 4, 5, 2, 11, 8]
STEPS = ["--steps", 3, "--lr", 1e-2, "--lr-schedule", "constant", "--warmup-steps", 0, "--grad-clip", 0, "--dropout", 0]
TABLES = ["embed_tokens", "lm_head"]
PATTERNS: Row = {"rank_pattern": {"k_proj": 5, r"1\.mlp\..*": 1}, "alpha_pattern": {"v_proj": 3}, "use_rslora": True}

# The model, the tokens that its vocabulary gains, and the adapter's settings.
CASES: list[tuple[str, int, Row]] = [
    ("llama", 0, {"target_modules": ["q_proj", *TABLES]}),
    ("gemma", 0, {"target_modules": ["q_proj", *TABLES]}),
    ("gpt2", 0, {"target_modules": ["c_attn", "wte"], "modules_to_save": ["ln_f", "wpe"], "fan_in_fan_out": True}),
    ("llama", 0, {"target_modules": "all-linear", **PATTERNS}),
    ("llama", 3, {"target_modules": ["v_proj"]}),
    ("llama-tied", -9, {"target_modules": ["lm_head"]}),
    ("llama", 3, {"target_modules": ["v_proj"], "modules_to_save": [*TABLES, "norm", "mlp"]}),
    ("llama-tied", 3, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
    ("llama-tied", 0, {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ("gemma", 2, {"target_modules": ["v_proj"], "trainable_token_indices": [7, 8, 3, 84]}),
    ("llama", 0, {"target_modules": ["v_proj"], "trainable_token_indices": {"embed_tokens": [9], "lm_head": [5, 9]}}),
    ("llama-tied", 2, {"target_modules": ["v_proj"], "modules_to_save": TABLES}),
    ("qwen3", 0, {"target_modules": ".*1.self_attn.(q|v)_proj", "modules_to_save": ["input_layernorm", "q_norm"]}),
    ("bloom", 0, {"target_modules": ["query_key_value", "word_embeddings"], "layers_to_transform": [1]}),
    ("opt-350m", 2, {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
    ("gpt-oss", 0, {"target_modules": "all-linear"}),
    ("gpt-neox", 0, {"target_modules": "all-linear"}),
    ("phi3", 0, {"target_modules": "all-linear"}),
    (
        "qwen3-moe",
        0,
        {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
    ("gpt-oss", 0, {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
    ("ministral3", 0, {"target_modules": ".*language_model.*_proj"}),
]


def adapt(base: PreTrainedModel, settings: Row) -> PeftModel:
    """As if it had been trained."""
    model = get_peft_model(base, LoraConfig(**{"r": 2, "lora_alpha": 6, **settings}))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
    return model.eval()


def load_whole(what: str, base: PreTrainedModel, folder: Path) -> PeftModel:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = PeftModel.from_pretrained(base, folder)
    complaints = [str(one.message) for one in caught if "missing" in str(one.message).lower()]
    adapted = sum("lora_A" in name or "lora_embedding_A" in name for name, _ in model.named_parameters())
    names = {name.replace("tower.vision_model.", "tower.") for name in load_file(folder / "adapter_model.safetensors")}
    saved = sum("lora_A" in name or "lora_embedding_A" in name for name in names)
    tap.equal((complaints, adapted), ([], saved), f"{what}: peft loads all of it")
    return model


def scores(folder: Path, ids: list[int]) -> list[float]:
    (result,) = generate(folder, [{"input_ids": ids}], "--max-new-tokens", 0, "--prompt-logprobs")
    return [logprob for logprob in result["prompt_logprobs"] if logprob is not None]


def take_steps(model: PeftModel) -> list[float]:
    """Gives each step's loss and gradient norm."""
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, ids, seen = torch.optim.AdamW(learning, lr=1e-2, weight_decay=0), torch.tensor([IDS]), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        seen += [loss.item(), float(torch.nn.utils.clip_grad_norm_(learning, 1e30))]
        optimizer.step()
    return seen


def resized(name: str, more: int) -> PreTrainedModel:
    model = load(MODELS / name)
    if more:
        model.resize_token_embeddings(model.config.vocab_size + more, mean_resizing=False)
    return model


def check_text_case(name: str, more: int, settings: Row, scratch: Path) -> None:
    what = f"{name}{more:+} with {json.dumps(settings)}"
    theirs, ours, merged, data = (scratch / part for part in ("theirs", "ours", "merged", "row.jsonl"))
    model = adapt(resized(name, more), settings)
    model.save_pretrained(theirs)
    tap.close(scores(theirs, IDS), reference_logprobs(model, IDS), f"{what}: it runs")

    data.write_text(json.dumps({"input_ids": IDS}))
    metrics = train(theirs, data, ours, *STEPS)
    tap.close([line[key] for line in metrics for key in ("loss", "grad_norm")], take_steps(model), f"{what}: it trains")
    trained = scores(ours, IDS)
    tap.close(trained, reference_logprobs(load_whole(what, resized(name, more), ours), IDS), f"{what}: and is saved")

    run("train", ["--model", ours, "--merge", "--steps", 0, "--out", merged])
    tap.close(trained, reference_logprobs(load(merged), IDS), f"{what}: it merges")


def with_old_names(folder: Path, old: Path, renames: dict[str, str]) -> None:
    def rename(name: str) -> str:
        return next((name.replace(now, then, 1) for now, then in renames.items() if now in name), name)

    old.mkdir()
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file({rename(name): tensor for name, tensor in tensors.items()}, old / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    (old / "adapter_config.json").write_text(json.dumps(config | {"target_modules": "old names"}))


OLD_NAMES = {
    "paligemma": [
        {".vision_tower.": ".vision_tower.vision_model."},
        {
            ".model.vision_tower.": ".vision_tower.vision_model.",
            ".model.language_model.": ".language_model.model.",
            ".model.multi_modal": ".multi_modal",
        },
    ],
    "mllama": [
        {
            ".model.vision_model.": ".vision_model.",
            ".model.language_model.": ".language_model.model.",
            ".model.multi_modal": ".multi_modal",
        }
    ],
}


@torch.no_grad()
def check_image_answer(what: str, folder: Path, model: Any, source: Path, row: Row) -> None:
    whole_paths = row | {"images": [str(source / path) for path in row["images"]]}
    (answer,) = generate(folder, [whole_paths], "--max-new-tokens", 4, "--ignore-eos")
    new = torch.tensor(answer["token_ids"])
    logits = vision_reference.Reader(source, source).read(row).followed_by(new[:-1]).logits(model)[-len(new) :]
    tap.close(answer["logprobs"], logits.double().log_softmax(-1).gather(1, new[:, None]).flatten().tolist(), what)


def check_vision(name: str, row: Row, scratch: Path) -> None:
    source, theirs, ours, merged = MODELS / name, scratch / "theirs", scratch / "ours", scratch / "merged"
    model = adapt(vision_reference.load(source), {"target_modules": "all-linear", "lora_dropout": 0.1})
    model.save_pretrained(theirs)
    check_image_answer(f"{name} with all-linear: it runs", theirs, model, source, row)
    for index, renames in enumerate(OLD_NAMES.get(name, [])):
        with_old_names(scratch / "theirs", theirs := scratch / f"old-{index}", renames)
        check_image_answer(f"{name}: so it does with the names of transformers 4", theirs, model, source, row)

    train(theirs, source / "texts.jsonl", ours, "--steps", 2, "--lr", 1e-2, "--freeze", "vision")
    trained = load_whole(f"{name} with all-linear", vision_reference.load(source), ours)
    check_image_answer(f"{name} with all-linear: it trains and is saved", ours, trained, source, row)
    run("train", ["--model", ours, "--merge", "--steps", 0, "--out", merged])
    check_image_answer(f"{name} with all-linear: it merges", merged, trained, source, row)

    flags = ["--steps", 2, "--lr", 1e-2, "--lora-rank", 2, "--overwrite"]
    train(source, source / "texts.jsonl", ours, *flags)
    trained = load_whole(f"{name} with a new adapter", vision_reference.load(source), ours)
    check_image_answer(f"{name} with a new adapter: it is saved", ours, trained, source, row)


def check_added_tokens(tied: bool, scratch: Path) -> None:
    what, text = f"--add-tokens, {'tied' if tied else 'untied'}", "<a>tea<b>"
    shape, base, data = scratch / "shape", scratch / "base", scratch / "text.jsonl"
    config = json.loads((ROOT / "data/samples/demo/config.json").read_text())
    shape.mkdir()
    (shape / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "tie_word_embeddings": tied}))
    data.write_text(json.dumps({"text": text}))
    train(shape, data, base, "--from-scratch", "--steps", 1)

    train(base, data, scratch / "whole", "--add-tokens", "<a>,<b>", *STEPS)
    ids = AutoTokenizer.from_pretrained(scratch / "whole").encode(text)
    tap.equal(ids, [257, *b"tea", 258], f"{what}: transformers has the tokens")
    model, report = load_with_report(scratch / "whole")
    tap.equal([key for keys in report.values() for key in keys], [], f"{what}: and loads the model")
    tap.close(scores(scratch / "whole", ids), reference_logprobs(model, ids), f"{what}: which runs alike")

    train(base, data, scratch / "adapter", "--add-tokens", "<a>,<b>", "--lora-rank", 2, *STEPS)
    adapted = AutoPeftModelForCausalLM.from_pretrained(scratch / "adapter")
    tap.close(scores(scratch / "adapter", ids), reference_logprobs(adapted, ids), f"{what}: and its adapter")


def check_false_tie(folder: Path) -> None:
    settings = {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    adapt(resized("llama", 0), settings).save_pretrained(folder)
    try:
        said = run("train", ["--model", folder, "--data", "-", "--out", folder / "out"], [{"input_ids": IDS}])
    except SystemExit as refusal:
        said = str(refusal)
    tap.ok("would have peft tie" in said, "training is refused where peft would tie the head afterwards", said)


torch.manual_seed(0)
warnings.simplefilter("ignore")
for case in CASES:
    with tempfile.TemporaryDirectory() as temporary:
        check_text_case(*case, Path(temporary))
for dump in DUMPS:
    if not vision_reference.is_nanovlm(MODELS / dump.name):
        with tempfile.TemporaryDirectory() as temporary:
            check_vision(dump.name, next(row for row in dump.prompts("Why?") if row["images"]), Path(temporary))
for is_tied in (True, False):
    with tempfile.TemporaryDirectory() as temporary:
        check_added_tokens(is_tied, Path(temporary))
with tempfile.TemporaryDirectory() as temporary:
    check_false_tie(Path(temporary))
tap.done()
