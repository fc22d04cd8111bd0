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
    "photos": {
        "eps": 4 / 255,
        "ramp": 0.3,
        "epochs": None,
        "batch_size": 64,
        "lr": 0.1,
    },
}

# Under `photos`, for a backbone that has been trained before.
PRETRAINED: dict[str, Any] = {"optimizer": "adamw", "lr": 1e-3, "weight_decay": 0.05, "steps": 300}

# For an optimizer other than the preset's: a rate that suits one would wreck the other.
OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 0.02, "weight_decay": 5e-4},
    "adamw": {"lr": 3e-3, "weight_decay": 0.05},
}

USUAL_SIZE = 32
PRETRAINED_SIZE = 96

# Where a selector measures better with other values than the defaults, which are `influence`'s.
SELECTOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "bilevel-paper": {
        "unroll_stages": 1,
        "unroll_steps": 3,
        "selection_rounds": 8,
        "selection_sample": 1000,
    },
}
