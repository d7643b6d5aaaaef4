"""The parts of gpu_report.py, the riskiest first. Each is sized to end well within its time limit on an H100."""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from bench import GPU_WORKLOADS
from measuring import Gpu, output_of
from workloads import SHAPES, sized

SCRATCH = "@scratch"  # in a command, an empty folder of the step's own
SHORT_JOB_S, TEST_S = 60, 300
FEATURE_SHARES = 3
MODELS, TEXT = Path("tests/dumps/models"), Path("data/samples/village.txt")
NO_HOPPER = {"CAUSAL_HOPPER_ATTENTION": "0"}

# Every call's status is checked anyway, and a test makes one fail on purpose. A test may work on the CPU for long
# before its first CUDA call. initcheck would find nothing, since all device memory starts zeroed.
SANITIZER_FLAGS = "--error-exitcode 1 --report-api-errors no --launch-timeout 0 --print-limit 5"
# cuBLAS's kernels take most of the time, and synchronise in ways that these tools may not know.
LIBRARY_KERNELS = ("cublas", "cutlass", "nvjet", "gemm")


@dataclass(frozen=True)
class Site:
    """What this machine has. A tool that it lacks is None."""

    build: Path
    gpu: Gpu
    architecture: str  # for CUDA_ARCHS
    nvcc: str | None
    sanitizer: str | None
    profiler: str | None
    python: str | None  # one that has transformers, and a PyTorch that can use the GPU


@dataclass(frozen=True)
class Step:
    name: str
    command: list[object]
    environment: Mapping[str, str] = field(default_factory=dict)
    share_s: float | None = None  # the most that it may take of its part's time, so that a hang leaves the others some
    obstacle: str | None = None  # why it cannot run here


@dataclass(frozen=True)
class Part:
    name: str
    summary: str
    steps: Callable[[Site], list[Step]]
    side_by_side: bool = False  # its steps time nothing, so they may share the GPU


def script(site: Site, name: str, *words: object) -> list[object]:
    return [site.python or sys.executable, f"scripts/bench/{name}.py", *words]


def lacks_pytorch(site: Site) -> str | None:
    advice = "name a Python that has them in $PYTHON, or let `scripts/python.sh --version` install them"
    return None if site.python else f"it needs PyTorch for CUDA and transformers: {advice}"


# ---- Building and testing ----


def gpu_tests(site: Site, folder: str) -> list[Path]:
    """The test programs that open a GPU."""
    sources = sorted(path for path in Path("tests", folder).glob("*.c") if not path.name.startswith("cpu_"))
    opening = (path for path in sources if re.search(r"\b(for_each_target|run_op_test)\(", path.read_text()))
    return [site.build / path.with_suffix(".t") for path in opening]


def build(site: Site) -> list[Step]:
    programs = [site.build / name for name in ("train", "generate", "time_attention")]
    make = [*shlex.split(os.environ.get("MAKE", "make")), "--silent", "--keep-going", f"-j{os.cpu_count()}"]
    settings = [f"BUILD={site.build}", f"NVCC={site.nvcc}", f"CUDA_ARCHS={site.architecture}"]
    targets = [*programs, *gpu_tests(site, "kernels"), *gpu_tests(site, "model")]
    return [Step(f"for sm_{site.architecture}", [*make, *settings, *targets])]


def tests(folder: str, site: Site) -> list[Step]:
    return [Step(path.stem, [path], share_s=TEST_S) for path in gpu_tests(site, folder)]


def short_jobs(site: Site) -> list[Step]:
    """Whole models, which between them launch each kind of kernel a few times, on small grids."""
    train = [site.build / "train", "--device", "cuda", "--steps", 1, "--out", f"{SCRATCH}/out"]
    generate = [site.build / "generate", "--device", "cuda", "--max-new-tokens", 4, "--ignore-eos"]
    generate += ["--out", f"{SCRATCH}/out"]
    # These two have heads of 64, which Hopper's kernels take.
    new_gpt2 = [*train, "--model", SHAPES / "gpt2-1m", "--from-scratch", "--data", TEXT, "--batch-size", 2]
    new_gpt2 += ["--seq-len", sized(150, 8)]
    new_llama = [*generate, "--model", SHAPES / "llama-16m", "--from-scratch", "--prompt", "word " * sized(30, 1)]

    def tuning(model: str, *flags: object) -> Step:
        command = [*train, "--model", MODELS / model, "--data", MODELS / model / "rows.jsonl", "--batch-size", 2]
        return Step(" ".join(map(str, ["train", model, *flags])), [*command, *flags], NO_HOPPER)

    def answering(model: str, *flags: object) -> Step:
        command = [*generate, "--model", MODELS / model, "--prompts", MODELS / model / "prompts.jsonl"]
        return Step(" ".join(map(str, ["generate", model, *flags])), [*command, *flags], NO_HOPPER)

    return [
        Step("train", new_gpt2),
        Step("generate", new_llama),
        Step("train in fp8", [*new_gpt2, "--dtype", "fp8"], obstacle=None if site.gpu.fp8 else "this GPU has no fp8"),
        Step("generate in int8, with top-p", [*new_llama, "--quantize", "int8", "--top-p", 0.9], NO_HOPPER),
        tuning("qwen3", "--optimizer", "muon"),
        tuning("bloom", "--dtype", "fp32"),
        tuning("gpt-oss"),
        tuning("mllama"),
        *(job(model) for model in ("gemma2", "gemma4-moe", "qwen2-moe") for job in (tuning, answering)),
        answering("gpt-oss-mxfp4", "--top-logprobs", 2),
    ]


def first_run(site: Site) -> list[Step]:
    hopper = [step for step in tests("kernels", site) if "hopper" in step.name]
    return [replace(step, share_s=SHORT_JOB_S) for step in short_jobs(site)] + hopper


# ---- Under NVIDIA's tools ----


def sanitized(site: Site, tool: str, steps: list[Step], *flags: str) -> list[Step]:
    prefix = [site.sanitizer, "--tool", tool, *SANITIZER_FLAGS.split(), *flags]
    lack = None if site.sanitizer else "compute-sanitizer is not installed"
    return [
        replace(step, command=[*prefix, *step.command], share_s=None, obstacle=lack or step.obstacle) for step in steps
    ]


def memcheck(of_attention: bool, site: Site) -> list[Step]:
    """On the op tests, where each tensor is an allocation of its own. Inside a model's arena, no access would stray."""
    chosen = [step for step in tests("kernels", site) if step.name.startswith("attention") == of_attention]
    return sanitized(site, "memcheck", chosen)


def on_short_jobs(tool: str, site: Site) -> list[Step]:
    """racecheck follows each access to shared memory on the host, which is too slow for the op tests' large cases."""
    is_old = site.sanitizer and "--kernel-name-exclude" not in output_of(site.sanitizer, "--help")  # CUDA 12.1's is
    option = "--kernel-regex-exclude" if is_old else "--kernel-name-exclude"
    exclusions = (word for substring in LIBRARY_KERNELS for word in (option, f"kns={substring}"))
    return sanitized(site, tool, short_jobs(site), *exclusions)


def profiles(kind: str, cases: list[str], site: Site) -> list[Step]:
    lack = None if site.profiler else "Nsight Compute (ncu) is not installed"
    tool = {"NCU": site.profiler or ""}
    return [Step(case, script(site, "profile_step", kind, *case.split()), tool, obstacle=lack) for case in cases]


# ---- Checks and benchmarks ----


def check(name: str, site: Site) -> list[Step]:
    return [Step(name, script(site, "gpu_checks", name))]


def losses(site: Site) -> list[Step]:
    shapes = sized(["gpt2-124m", "smollm2-135m"], ["gpt2-124m"])
    return [Step(shape, script(site, "follow_pytorch", shape), obstacle=lacks_pytorch(site)) for shape in shapes]


def dependent_launch(site: Site) -> list[Step]:
    timing = script(site, "bench", "--ours", "decode", "1")
    steps = [
        replace(*check("dependent-launch", site), name="on and off agree"),
        Step("on", timing, {"CAUSAL_DEPENDENT_LAUNCH": "1"}),
        Step("off", timing, {"CAUSAL_DEPENDENT_LAUNCH": "0"}),
    ]
    return [replace(step, obstacle=None if site.gpu.capability >= 90 else "it came with Hopper") for step in steps]


def wide_decoding(site: Site) -> list[Step]:
    timing = script(site, "bench", "--ours", "decode", "64")
    return [Step(name, timing, {"CAUSAL_WIDE_DECODING": value}) for name, value in (("fused", "1"), ("cuBLASLt", "0"))]


def bench(words: str, site: Site) -> list[Step]:
    command = script(site, "bench", "--fastest", *words.split())
    if site.python:
        return [Step(words, command)]
    return [Step(words, [*command, "--ours"]), Step("PyTorch's side", [], obstacle=lacks_pytorch(site))]


def time_to_loss(flags: list[str], site: Site) -> list[Step]:
    """The second part goes on from the runs of the first, if the same program made them."""
    program = site.build / "train"
    version = hashlib.sha256(program.read_bytes() if program.exists() else b"").hexdigest()[:8]
    tiny = "--tokens 640 --batch-size 2 --seq-len 16 --adamw-rates 1e-3 --muon-rates 1e-2 --shares 0.5 1"
    command = script(site, "time_to_loss", "--out", site.build / f"time-to-loss-{version}", *sized("", tiny).split())
    is_fast = site.gpu.capability >= 90 and site.gpu.memory_mib >= 70 << 10
    slow = None if is_fast else "it would take too long on this GPU: run scripts/bench/time_to_loss.py by itself"
    return [Step("gpt2-124m", [*command, *flags], obstacle=lacks_pytorch(site) or slow)]


def features(share: int, site: Site) -> list[Step]:
    command = script(site, "bench", "features", "--share", share, FEATURE_SHARES)
    return [Step(f"share {share + 1} of {FEATURE_SHARES}", command, obstacle=lacks_pytorch(site))]


def post_training(site: Site) -> list[Step]:
    kinds = ("dpo", "kto", "grpo", "grpo-lora", "distillation", "groups")
    return [Step(kind, script(site, "post_training", kind)) for kind in kinds]


BUILD = Part("build", "the programs and the GPU's tests, for this GPU alone", build)
PARTS = [
    Part("first-run", "short jobs of each kind, and the test of Hopper's attention", first_run, side_by_side=True),
    Part("op-tests", "each op against its reference", partial(tests, "kernels"), side_by_side=True),
    Part("model-tests", "whole models against PyTorch's reference outputs", partial(tests, "model"), side_by_side=True),
    Part("ranks", "two NCCL ranks take the steps of one", partial(check, "ranks")),
    Part("loss", "training from scratch on real text follows PyTorch, and its model is sampled", losses),
    Part("dependent-launch", "decoding with it on and off: the same bits, and the speeds", dependent_launch),
    Part("wide-decoding", "a batch of 64 on the fused matmuls and on cuBLASLt: the speeds", wide_decoding),
    Part("deterministic", "two runs with --deterministic give the same bits", partial(check, "deterministic")),
    Part("vram", "--measure-vram is within 2% of the driver's figure", partial(check, "vram")),
    Part("large-tensors", "more than 2^31 numbers in a tensor", partial(check, "large")),
    Part("memcheck-attention", "attention's tests, for stray accesses", partial(memcheck, True), side_by_side=True),
    Part("memcheck-ops", "the other ops' tests, likewise", partial(memcheck, False), side_by_side=True),
    Part("synccheck", "short jobs, for misused barriers", partial(on_short_jobs, "synccheck"), side_by_side=True),
    Part("racecheck", "short jobs, for races in shared memory", partial(on_short_jobs, "racecheck"), side_by_side=True),
    Part("bench-attention", "beside cuDNN and FlashAttention 2", partial(bench, "attention")),
    *(
        Part(f"bench-{kind}-{shape}", "beside PyTorch's fastest mode", partial(bench, f"{kind} {shape}"))
        for kind, shape in dict.fromkeys((workload.kind, workload.shape) for workload in GPU_WORKLOADS)
    ),
    Part(
        "profile-train",
        "each kernel's share of a training step",
        partial(profiles, "train", ["gpt2-124m 32 1024", "llama-1b 8 2048"]),
    ),
    Part(
        "profile-decode",
        "each kernel's share of a decoding step",
        partial(profiles, "decode", ["smollm2-135m 1", "smollm2-135m 64", "llama-1b 1"]),
    ),
    Part("post-training", "a step of DPO, KTO, GRPO and distillation, beside TRL if it is there", post_training),
    Part("time-to-loss-adamw", "the loss that a tuned AdamW reaches", partial(time_to_loss, ["--adamw-only"])),
    Part("time-to-loss-muon", "how soon Muon reaches it, against PyTorch's time", partial(time_to_loss, [])),
    Part("scaling", "training's speed on all the GPUs", partial(check, "scaling")),
    *(
        Part(f"features-{share + 1}", "whole jobs beside transformers", partial(features, share))
        for share in range(FEATURE_SHARES)
    ),
]
