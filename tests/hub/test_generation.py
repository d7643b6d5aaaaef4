"""A batch of unequal prompts gives the greedy text and the logprobs that transformers gives for each alone."""

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel

from support import REAL_MODELS, SAMPLE, Row, download, generate, load, reference_logprobs, rounding_tolerance, tap

NEW_TOKENS = 24
PROMPTS = {
    "one token": "The",
    "a sentence": "The capital of France is",
    "code": "def fibonacci(n):\n    if n < 2:\n",
    "Japanese": "こんにちは、世界。今日は",
    "a chat": "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n",
    "a long story": SAMPLE.read_text()[:1500],
}


def check_answer(
    what: str, answer: Row, model: PreTrainedModel, tokenizer: Tokenizer, prompt: list[int], tolerance: float
) -> None:
    tokens = torch.tensor([prompt])
    whole = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=NEW_TOKENS, do_sample=False)
    new = whole[0, len(prompt) :].tolist()
    want = {
        "prompt_ids": prompt,
        "token_ids": new,
        "text": tokenizer.decode(new),
        "finish_reason": "eos" if new[-1] == model.generation_config.eos_token_id else "length",
    }
    for key, value in want.items():
        tap.equal(answer[key], value, f"{what}: {key}")

    first, *scores = answer["prompt_logprobs"]
    logprobs = reference_logprobs(model, prompt + new)
    tap.equal((first, len(scores)), (None, len(prompt) - 1), f"{what}: every prompt token but the first is scored")
    if scores:
        tap.close(scores, logprobs[: -len(new)], f"{what}: prompt_logprobs", tolerance)
    else:
        tap.skip(f"{what}: prompt_logprobs", "a prompt of one token has none")
    tap.close(answer["logprobs"], logprobs[-len(new) :], f"{what}: logprobs", tolerance)


def check(name: str) -> None:
    folder = download(name)
    model, tokenizer = load(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    rows = ({"prompt": text} for text in PROMPTS.values())
    answers = generate(folder, rows, "--max-new-tokens", NEW_TOKENS, "--prompt-logprobs")
    tolerance = rounding_tolerance(model)
    for (kind, text), answer in zip(PROMPTS.items(), answers, strict=True):
        check_answer(f"{name}, {kind}", answer, model, tokenizer, tokenizer.encode(text).ids, tolerance)


for model_name in REAL_MODELS:
    check(model_name)
tap.done()
