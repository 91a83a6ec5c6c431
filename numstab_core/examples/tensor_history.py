"""The example of a tensor's history."""

from dataclasses import replace

import numpy as np

from numstab_core.examples.catalogue import EXAMPLES, HISTORY
from numstab_core.examples.example_checkpoints import CONTEXT, example_weights
from numstab_core.results.run import Run
from numstab_core.tensors.tracking.tensor_tracker import TensorTracker


def example_history() -> Run:
    """Track a tensor through a softmax that is computed in fp16 without first subtracting the maximum."""
    weights = example_weights()
    tracker = TensorTracker.preset("comprehensive")
    hidden = tracker.track(weights["embed_tokens.weight"][:CONTEXT], "hidden")
    tracker.snapshot(hidden, "embedded")
    tracker.apply(hidden, np.matmul, weights["layers.0.attn.out.weight"])
    tracker.apply(hidden, np.multiply, 3.5)
    tracker.apply(hidden, np.astype, np.float16)
    with np.errstate(all="ignore"):
        exponentials = tracker.apply(hidden, np.exp)
        tracker.apply(hidden, np.divide, exponentials.sum(-1, keepdims=True))
    return replace(tracker.to_run(), source=EXAMPLES[HISTORY].title)
