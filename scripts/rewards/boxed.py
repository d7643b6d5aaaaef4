#!/usr/bin/env python3
"""A --reward-command for answers that give the row's "completion" in \\boxed{}. Each named part becomes a metric."""

import json
import re
import sys

for line in sys.stdin:
    sample = json.loads(line)
    boxes = re.findall(r"\\boxed\{([^{}]*)\}", sample["text"])
    right = bool(boxes) and boxes[-1].strip() == str(sample["row"]["completion"]).strip()
    print(json.dumps({"right": float(right), "format": 0.2 * (len(boxes) == 1)}), flush=True)
