"""What the tests of real models share: TAP output, the downloads, our programs and the reference."""

import copy
import json
import os
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = ROOT / "data/samples/village.txt"
GPT2 = "openai-community/gpt2"
REAL_MODELS = [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m"]
TOLERANCE = 1e-4  # of fp32 results, as a relative norm

Row = dict[str, Any]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
disable_progress_bars()


class Tap:
    """Prints a line for each check. A program that dies before done() prints no plan, and so fails."""

    def __init__(self) -> None:
        self.count = self.failed = 0

    def ok(self, passed: bool, what: str, why: str) -> None:
        self.count += 1
        self.failed += not passed
        print(f"ok {self.count} - {what}" if passed else f"not ok {self.count} - {what}\n# {why}", flush=True)

    def equal(self, got: object, want: object, what: str) -> None:
        self.ok(got == want, what, f"got  {got!a:.2000}\n# want {want!a:.2000}")

    def close(self, got: Sequence[float], want: Sequence[float], what: str, tolerance: float = TOLERANCE) -> None:
        if len(got) != len(want):
            return self.ok(False, what, f"got {len(got)} values, want {len(want)}")
        ours, theirs = (torch.tensor(values, dtype=torch.float64) for values in (got, want))
        error = float((ours - theirs).norm() / theirs.norm())
        worst = int((ours - theirs).abs().argmax())
        self.ok(error <= tolerance, f"{what} (error {error:.1e})", f"at {worst}: got {got[worst]}, want {want[worst]}")

    def skip(self, what: str, why: str) -> None:
        self.ok(True, f"{what} # SKIP {why}", "")

    def done(self) -> None:
        if not self.count:  # prove would take an empty plan for a skip
            self.ok(False, "the test makes some check", "it made none")
        print(f"1..{self.count}")
        raise SystemExit(self.failed > 0)


tap = Tap()


def text_dumps() -> list[Path]:
    """The tiny models that take no images."""
    return [dump for dump in sorted((ROOT / "tests/dumps/models").iterdir()) if not (dump / "images").is_dir()]


def download(name: str) -> Path:
    configs = ["config.json", "generation_config.json"]
    tokenizer = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt"]
    return Path(snapshot_download(name, allow_patterns=["model.safetensors", *configs, *tokenizer]))


def run(program: str, flags: Iterable[object], rows: Iterable[Row] = ()) -> str:
    """Runs $TRAIN or $GENERATE in fp32 with the rows on its standard input, and gives its output."""
    command = [os.environ.get(program.upper(), f"./{program}"), "--dtype", "fp32", *map(str, flags)]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    result = subprocess.run(command, input=lines, capture_output=True, encoding="utf-8", check=False)
    if result.returncode:
        raise SystemExit(f"{' '.join(command)}\nexit status {result.returncode}\n{result.stderr}{result.stdout:.2000}")
    return result.stdout


def parse_lines(text: str) -> list[Row]:
    return [json.loads(line) for line in text.split("\n") if line]


def generate(model: Path, rows: Iterable[Row], *flags: object) -> list[Row]:
    return parse_lines(run("generate", ["--model", model, "--prompts", "-", "--json", *flags], rows))


def train(model: Path | str, data: Path, out: Path, *flags: object) -> list[Row]:
    """Gives the metrics of each step."""
    run("train", ["--model", model, "--data", data, "--out", out, *flags])
    return parse_lines((out / "metrics.jsonl").read_text())


def model_class(folder: Path) -> Any:
    is_wrapped = hasattr(AutoConfig.from_pretrained(folder), "text_config")
    return AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM


def load_with_report(folder: Path) -> tuple[PreTrainedModel, dict[str, Any]]:
    model, report = model_class(folder).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    return model, report


def load(folder: Path) -> PreTrainedModel:
    """In evaluation mode, so with no dropout."""
    return load_with_report(folder)[0]


@torch.no_grad()
def reference_logprobs(model: PreTrainedModel, ids: list[int]) -> list[float]:
    """Of each token after the first."""
    tokens = torch.tensor(ids)
    logits: Tensor = model(tokens[None, :-1], use_cache=False).logits[0]
    return logits.double().log_softmax(-1).gather(1, tokens[1:, None]).flatten().tolist()


def rounding_tolerance(model: PreTrainedModel) -> float:
    """TOLERANCE, unless transformers itself is less exact in fp32: Pythia's logits lie near 800."""
    ids = Tokenizer.from_file(f"{model.name_or_path}/tokenizer.json").encode(SAMPLE.read_text()[:1500]).ids
    exact = copy.deepcopy(model).double()
    exact.set_attn_implementation("sdpa")  # eager attention takes its softmax in fp32
    rounded, want = (torch.tensor(reference_logprobs(one, ids), dtype=torch.float64) for one in (model, exact))
    return max(TOLERANCE, 3 * float((rounded - want).norm() / want.norm()))
