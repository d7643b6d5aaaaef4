"""Time each feature of ./train and ./generate beside transformers, on a small input and on one about ten times larger.

Both sides get the same command line, and a time is the whole job's: loading, work, and writing the results. Only the
start-up rows count Python's imports. feature_peers.py is the other side, and feature_inputs.py makes the inputs.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from measuring import (
    GENERATE,
    MIB,
    TRAIN,
    Machine,
    RunError,
    Usage,
    describe,
    figure,
    find_gpus,
    find_machine,
    print_table,
    processor_has_bf16,
    ratio,
    read_lines,
    run,
)
from workloads import REHEARSAL, sized


@dataclass(frozen=True)
class Feature:
    """In the name and the command, {} stands for a size. A word with @ is an input, named for what it is."""

    name: str
    sizes: tuple[object, object]
    command: str
    counts_imports: bool = False


def generating(model: str, rows: str, new_tokens: object, flags: str = "") -> str:
    return f"generate --model @model_{model} --prompts @rows_{rows} --max-new-tokens {new_tokens} --ignore-eos {flags}"


def training(model: str, rows: str, batch: int, steps: object, flags: str = "") -> str:
    return f"train --model @model_{model} --data @rows_{rows} --batch-size {batch} --steps {steps} {flags}"


def mixed(command: str) -> str:
    """In mixed precision, where that is the fastest setting of both sides. On a GPU it is their default."""
    return f"{command} --dtype bf16" if processor_has_bf16() and not find_gpus() else command


MODELS = ("16M", "135M")
TEXT = "--tokenizer @tokenizer"
TOKENIZING = f"train --model @model_16M_config --from-scratch --show-data 1 {TEXT} --data"
SAMPLING = "--temperature 0.8 --top-k 0 --top-p 0.9 --repetition-penalty 1.2"
FEATURES = [
    Feature(
        "start-up to a first token, {}", MODELS, generating("{}_bf16", "prompt_1_40", 1, TEXT), counts_imports=True
    ),
    Feature("load safetensors, {}", MODELS, generating("{}_fp32", "ids_1_1", 1)),
    Feature("load PyTorch's .bin, {}", MODELS, generating("{}_bin", "ids_1_1", 1)),
    Feature("load 16-bit weights, {}", MODELS, generating("{}_bf16", "ids_1_1", 1)),
    Feature("initialise from scratch, {}", MODELS, generating("{}_config", "ids_1_1", 1, "--from-scratch")),
    Feature("save after one short step, {}", MODELS, training("{}_fp32", "ids_1_8", 1, 1)),
    Feature("save a checkpoint too, {}", MODELS, training("{}_fp32", "ids_1_8", 1, 1, "--save-every 1")),
    Feature("tokenize {} texts of 1 kB", (2000, 20000), f"{TOKENIZING} @rows_text_{{}}_1000"),
    Feature("template and tokenize {} chats", (2000, 20000), f"{TOKENIZING} @rows_chats_{{}}_200"),
    Feature("images: answer about {}", (3, 30), generating("vision_bf16", "images_{}_60", 8)),
    Feature("images: train on {} x 2", (1, 10), mixed(training("vision_fp32", "images_20_60", 2, "{}"))),
    Feature(
        "validate on {} x 256", (4, 40), mixed("train --model @model_llama_fp32 --data @rows_ids_{}_256 --eval-only")
    ),
    Feature(
        "LoRA: train on {} x 1024", (1, 10), mixed(training("llama_bf16", "ids_40_256", 4, "{}", "--lora-rank 16"))
    ),
    Feature("LoRA: generate {} tokens", (8, 80), generating("135M_lora", "ids_1_32", "{}")),
    Feature("LoRA: merge, {}", MODELS, "train --model @model_{}_lora --merge --steps 0"),
    Feature(
        "Muon: train on {} x 1024", (2, 20), mixed(training("blocks_fp32", "ids_40_256", 4, "{}", "--optimizer muon"))
    ),
    Feature("long context: train on {}", (800, 8000), mixed(training("blocks_fp32", "ids_1_{}", 1, 1))),
    Feature("long context: prefill {}", (2000, 20000), generating("blocks_bf16", "ids_1_{}", 1)),
    Feature("long answer of {} tokens", (100, 1000), generating("llama_bf16", "ids_1_32", "{}")),
    Feature("many prompts: {}", (100, 1000), generating("llama_bf16", "prompt_{}_100", 8, TEXT)),
    Feature("vocabulary of {}: train", (25600, 256000), mixed(training("{}_fp32", "ids_40_256", 2, 1))),
    Feature("vocabulary of {}: generate", (25600, 256000), generating("{}_bf16", "ids_8_32", 32)),
    Feature("sample with top-p and a penalty, 8 x {}", (8, 80), generating("llama_bf16", "ids_8_32", "{}", SAMPLING)),
    Feature("score {} x 256", (4, 40), generating("llama_bf16", "ids_{}_256", 0, "--prompt-logprobs")),
    Feature("choices: {} x 4", (10, 100), generating("llama_bf16", "choices_{}_400", 0, TEXT)),
    Feature("prefill in bf16, {} x 256", (1, 10), generating("135M_bf16", "ids_{}_256", 1)),
    Feature("prefill in int8, {} x 256", (1, 10), generating("135M_bf16", "ids_{}_256", 1, "--quantize int8")),
    Feature("experts: train on {} x 1024", (1, 10), mixed(training("experts_fp32", "ids_40_256", 4, "{}"))),
    Feature("experts: generate {} x 32", (4, 40), generating("experts_bf16", "ids_{}_128", 32)),
    Feature("windows: prefill {}", (1000, 10000), generating("windows_bf16", "ids_1_{}", 8)),
    Feature("ALiBi: prefill {}", (400, 4000), generating("alibi_bf16", "ids_1_{}", 8)),
]
# A job that is over sooner runs twice: a virtual machine is slow to give memory the first time.
SHORT_JOB_S = sized(10, 0)
Side = Callable[[list[str]], Usage | None]
HEADER = ["feature", "our seconds", "transformers", "times as fast", "our MiB", "transformers"]


class Bench:
    """A folder for the inputs and outputs, and the server that runs the peer's jobs."""

    def __init__(self, machine: Machine, inputs: Path, scratch: Path, server: "subprocess.Popen[str]") -> None:
        self.machine, self.inputs, self.scratch, self.server = machine, inputs, scratch, server
        self.device = "cuda" if machine.gpu else "cpu"
        self.peer_flags = sized([], ["--device", "cpu"])

    def ask(self, words: list[str]) -> Usage | None:
        assert self.server.stdin and self.server.stdout
        print(json.dumps(words), file=self.server.stdin, flush=True)
        answer = json.loads(self.server.stdout.readline())
        return Usage(**answer) if answer else None

    def command_line(self, command: str) -> list[str]:
        """Makes the inputs that it names."""
        paths = {word: str(self.inputs / word[1:]) for word in command.split() if word.startswith("@")}
        self.ask(["make", self.device, *paths.values()])
        words = [paths.get(word, word) for word in command.split()]
        return [*words, "--device", self.device, "--threads", str(self.machine.threads), "--out", f"{self.scratch}/out"]

    def device_mib(self) -> float:
        """As the run reported it; 0 if it did not."""
        reports = [path for path in (self.scratch / "stats", self.scratch / "out/metrics.jsonl") if path.is_file()]
        return float(
            max((line["peak_bytes"] for path in reports for line in read_lines(path.read_text())), default=0) / MIB
        )

    def ours(self, words: list[str]) -> Usage:
        program, *flags = words
        _, usage = run([TRAIN, *flags] if program == "train" else [GENERATE, *flags, "--stats", self.scratch / "stats"])
        return replace(usage, peak_mib=self.device_mib()) if self.machine.gpu else usage

    def peer_from_cold(self, words: list[str]) -> Usage:
        _, usage = run([sys.executable, Path(__file__).with_name("feature_peers.py"), *words])
        return replace(usage, peak_mib=0) if self.machine.gpu else usage

    def once(self, side: Side, words: list[str]) -> Usage | None:
        """With no earlier outputs, and no token cache."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        try:
            return side(words)
        except RunError as error:
            print(f"  failed with {error}", file=sys.stderr)
            return None

    def best(self, side: Side, words: list[str]) -> Usage | None:
        first = self.once(side, words)
        second = self.once(side, words) if first and first.wall_s < SHORT_JOB_S else None
        return second if first and second and second.wall_s < first.wall_s else first

    def measure(self, feature: Feature, size: object) -> list[Usage | None]:
        words = self.command_line(feature.command.format(size))
        peer = self.peer_from_cold if feature.counts_imports else self.ask
        return [self.best(self.ours, words), self.best(peer, [*words, *self.peer_flags])]


def table_row(name: str, usages: list[Usage | None], cpu_time: bool) -> list[str]:
    our, their = ((usage.cpu_s if cpu_time else usage.wall_s) if usage else None for usage in usages)
    peaks = (f"{usage.peak_mib:,.0f}" if usage and usage.peak_mib else "-" for usage in usages)
    return [name, figure(our), figure(their), ratio(their, our), *peaks]


def parse(words: list[str]) -> tuple[argparse.Namespace, list[Feature]]:
    parser = argparse.ArgumentParser(prog="bench.py features", description=__doc__)
    parser.add_argument("words", nargs="*", help="run the features whose names have any of these words: LoRA prefill")
    parser.add_argument("--cpu-time", action="store_true", help="one thread and processor time, for a busy machine")
    parser.add_argument("--inputs", type=Path, help="keep the inputs, about 3 GB, in this folder for the next run")
    parser.add_argument("--share", type=int, nargs=2, default=[0, 1], metavar=("I", "N"), help="every Nth, from I")
    args = parser.parse_args(words)
    chosen = [each for each in FEATURES if any(word.lower() in each.name.lower() for word in args.words or [""])]
    if not chosen:
        parser.error("no feature has those words; there are:\n  " + "\n  ".join(f.name.format("N") for f in FEATURES))
    if REHEARSAL:  # only these have tiny inputs
        chosen = [each for each in chosen if each.sizes == MODELS and not each.counts_imports]
    first, stride = args.share
    return args, chosen[first::stride]


def main(words: list[str]) -> bool:
    """Whether every job ran."""
    args, chosen = parse(words)
    if args.cpu_time:
        os.environ |= {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "RAYON")}
    machine, rows, complete = find_machine(), [], True
    with tempfile.TemporaryDirectory() as folder:
        inputs, scratch = (args.inputs or Path(folder)).resolve(), Path(folder, "scratch")
        inputs.mkdir(parents=True, exist_ok=True)
        # The second keeps the server from starting CUDA, which its forks then could not.
        os.environ |= {"CAUSAL_CACHE": str(scratch), "PYTORCH_NVML_BASED_CUDA_CHECK": "1", "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, str(Path(__file__).with_name("feature_server.py"))]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
            bench = Bench(machine, inputs, scratch, server)
            for feature, size in [(each, size) for each in chosen for size in each.sizes]:
                usages = bench.measure(feature, size)
                complete &= all(usages)
                rows.append(table_row(feature.name.format(size), usages, args.cpu_time))
                print(*rows[-1], sep="  ", file=sys.stderr)
    print(describe(machine) + (", processor time" if args.cpu_time else ""))
    print_table(HEADER, rows)
    return complete
