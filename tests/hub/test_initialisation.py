"""--from-scratch draws each tensor as transformers does, in every text family that has a dump."""

import json
import math
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from support import load, tap, text_dumps, train

DRAWS = 20  # of transformers' weights, so that nearly all the sampling error is ours
STANDARD_ERRORS = 5


def is_drawn_like(ours: Tensor, theirs: Tensor) -> bool:
    """`theirs` is a stack of draws. What is the same in all, such as a norm or the padding row, must be so in ours."""
    fixed = (theirs == theirs[0]).all(0)
    if not ours[fixed].equal(theirs[0][fixed]):
        return False
    if fixed.all():
        return True
    got, want = ours[~fixed], theirs[:, ~fixed]
    margin = STANDARD_ERRORS * want.std() / math.sqrt(len(got))
    return bool((got.mean() - want.mean()).abs() < margin and (got.std() - want.std()).abs() < margin / math.sqrt(2))


def check(dump: Path, folder: Path) -> None:
    """The deviation is not the default, to show that it is read. One step at a rate of zero saves the first weights."""
    config = json.loads((dump / "config.json").read_text())
    config = config.get("text_config", config)
    config |= {key: 0.05 for key in ("initializer_range", "init_std") if key in config}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    train(folder, dump / "rows.jsonl", folder / "out", "--from-scratch", "--steps", 1, "--lr", 0)

    settings = AutoConfig.from_pretrained(folder)
    draws = [AutoModelForCausalLM.from_config(settings, dtype=torch.float32).state_dict() for _ in range(DRAWS)]
    weights = {name: weight.detach() for name, weight in load(folder / "out").named_parameters()}
    unlike = [
        f"{name}: mean {weight.mean():.4f}, deviation {weight.std():.4f}, not {draws[0][name].std():.4f}"
        for name, weight in weights.items()
        if not is_drawn_like(weight, torch.stack([draw[name] for draw in draws]))
    ]
    tap.equal(unlike, [], f"{dump.name}: every tensor has transformers' mean and deviation")
    stacks = [weight for name, weight in weights.items() if weight.ndim > 1 and not name.endswith("bias")]
    endings = [tuple(matrix[-8:].tolist()) for stack in stacks for matrix in torch.atleast_2d(stack.flatten(-2))]
    tap.equal(len(set(endings)), len(endings), f"{dump.name}: no two matrices have the same draws")


torch.manual_seed(0)
with tempfile.TemporaryDirectory() as scratch:
    for source in text_dumps():
        check(source, Path(scratch) / source.name)
tap.done()
