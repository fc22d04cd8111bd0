"""Named starting points, as changes to the defaults. docs/method.md explains each value."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "quick": {},
    "paper": {
        "method": "derpll",
        "selector": "bilevel-paper",
        "backbone": "resnet18",
        "attack_steps": 10,
        "epochs": 30,
        "lr": 0.1,
        "averaging": 0.0,
    },
    "demo": {"epochs": 30, "batch_size": 64, "replay_size": 16, "memory": 20, "lr": 0.1},
}

# Where a selector measures better with other values than the defaults, which are `influence`'s.
SELECTOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "bilevel-paper": {
        "unroll_stages": 1,
        "unroll_steps": 3,
        "selection_rounds": 10,
        "selection_sample": 1000,
    },
}
