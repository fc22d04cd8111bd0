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
        "subset": "all",
    },
    "best": {
        "backbone": "wide",
        "memory": None,
        "memory_bytes": "100images",
        "epochs": 24,
    },
    "demo": {
        "epochs": 30,
        "batch_size": 64,
        "replay_size": 16,
        "memory": 20,
        "lr": 0.1,
        "subset": 200,
    },
    "photos": {
        # The memory is decoded for training, so a count keeps many classes within RAM.
        "memory": 500,
        "memory_bytes": "130images",
        "eps": 4 / 255,
        "ramp": 0.3,
        "epochs": None,
        "batch_size": 64,
        "replay_size": 64,
        "optimizer": "adamw",
        "lr": 3e-3,
        "weight_decay": 0.05,
        "first_averaging": 0.25,
        "augment": ("zoom", "mix"),
    },
}

USUAL_EPS = {"linf": 8 / 255, "l2": 0.5}

# Under `photos`, for a backbone that has been trained before.
PRETRAINED: dict[str, Any] = {
    "attack_steps": 2,
    "ramp": 0.15,
    "steps": 400,
    "batch_size": 32,
    "replay_size": 32,
    "lr": 1e-3,
    "averaging": 0.15,
    "first_averaging": 0.15,
}

# For an optimizer other than the preset's: a rate that suits one would wreck the other.
OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 0.02, "weight_decay": 5e-4},
    "adamw": {"lr": 3e-3, "weight_decay": 0.05},
}

# The side of a user's images, from random weights and from pretrained ones.
USUAL_SIZES = {"cpu": (48, 96), "cuda": (64, 160)}

# Where a selector measures better with other values than the defaults, which are `influence`'s.
SELECTOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "bilevel-paper": {
        "unroll_stages": 1,
        "unroll_steps": 3,
        "selection_rounds": 8,
        "selection_sample": 1000,
    },
}
