"""Families whose weights are not at hand open at their published sizes, in the files that transformers writes.

Each folder has a config with the published sizes and settings, and a safetensors file that is a header and a hole. Its
names and shapes are those that transformers saves for that config. Opening a model matches every one of them.
"""

import json
import math
import struct
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion

from support import ROOT, Row, model_class, run, tap

PUBLISHED = json.loads((ROOT / "scripts/published_sizes.json").read_text())


def saved_shapes(folder: Path) -> dict[str, list[int]]:
    with torch.device("meta"):
        model = model_class(folder).from_config(AutoConfig.from_pretrained(folder))
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return {name: list(tensor.shape) for name, tensor in revert_weight_conversion(model, tensors).items()}


def write_hollow(path: Path, shapes: dict[str, list[int]]) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def refusal(program: str, *flags: object) -> str:
    try:
        run(program, flags, [{"input_ids": [5]}])
    except SystemExit as stop:
        return str(stop)
    return ""


def check(name: str, settings: Row, folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(settings))
    write_hollow(folder / "model.safetensors", saved_shapes(folder))
    said = refusal("generate", "--model", folder, "--prompts", "-", "--json", "--memory-limit", "1M")
    tap.ok("this model needs at least" in said, f"{name}: every tensor matches, and only memory is lacking", said)
    said = refusal("train", "--model", folder, "--measure-vram", 1, "--seq-len", 256, "--lora-rank", 8)
    tap.equal(said, "", f"{name}: its memory is planned")


for title, published in PUBLISHED.items():
    with TemporaryDirectory() as scratch:
        check(title, published, Path(scratch))
tap.done()
