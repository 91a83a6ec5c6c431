"""A candidate that calls each module once for each token, against a reference that calls it once."""

import pytest
import torch
from torch import nn

import numstab_core as ns

WIDTH, LENGTH, PROMPT = 16, 30, 5
IDS = torch.randint(50, (2, LENGTH), generator=torch.manual_seed(0))


class WindowedAttention(nn.Module):
    """Attends to the last `window` positions. With `forgets_window`, a single token attends to all of them."""

    def __init__(self, window, forgets_window):
        super().__init__()
        self.window, self.forgets_window = window, forgets_window
        self.query, self.memory = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, past):
        past.append(self.memory(x))
        memory = torch.cat(past, 1)
        positions = torch.arange(memory.shape[1])
        distance = positions[-x.shape[1] :, None] - positions
        is_hidden = distance < 0
        if x.shape[1] > 1 or not self.forgets_window:
            is_hidden |= distance >= self.window
        return (self.query(x) @ memory.mT).masked_fill(is_hidden, -torch.inf).softmax(-1) @ memory


class Layer(nn.Module):
    def __init__(self, window, forgets_window):
        super().__init__()
        self.attention, self.dense = WindowedAttention(window, forgets_window), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, past):
        x = x + self.attention(x, past)
        return x + self.dense(x).tanh()


class Decoder(nn.Module):
    def __init__(self, in_steps=False, forgets_window=False):
        super().__init__()
        torch.manual_seed(0)
        self.sizes = [PROMPT] + [1] * (LENGTH - PROMPT) if in_steps else [LENGTH]
        self.embedding, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.layers = nn.ModuleList(Layer(window, forgets_window) for window in (100, 8, 100))

    def forward(self, ids):
        pasts = [[] for _ in self.layers]
        logits = []
        for piece in ids.split(self.sizes, 1):
            x = self.embedding(piece)
            for layer, past in zip(self.layers, pasts, strict=True):
                x = layer(x, past)
            logits.append(self.head(x))
        return torch.cat(logits, 1)


def faulty(run):
    return [finding.name for finding in run.findings if finding.kind in ("divergence", "precision")]


@pytest.mark.parametrize("format", [None, "fp16"])
def test_a_step_that_attends_past_its_window_is_named_alone(format):
    run = ns.diff(Decoder(), Decoder(in_steps=True, forgets_window=True), IDS, format=format)
    assert faulty(run) == ["layers.1.attention"]
    assert run.verdict != "safe"


@pytest.mark.parametrize("format", [None, "fp16"])
def test_sound_steps_are_all_paired_and_safe(format):
    run = ns.diff(Decoder(), Decoder(in_steps=True), IDS, format=format)
    assert (run.verdict, faulty(run), run.details["unmatched"]) == ("safe", [], [])


def test_steps_in_another_order_are_no_fault():
    class Chunked(nn.Module):
        def __init__(self, chunks):
            super().__init__()
            torch.manual_seed(0)
            self.chunks, self.dense = chunks, nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            last_first = [self.dense(chunk) for chunk in reversed(x.chunk(self.chunks))]
            return torch.cat(last_first[::-1])

    run = ns.diff(Chunked(1), Chunked(4), torch.randn(32, WIDTH))
    assert (run.verdict, run.findings) == ("safe", ())


@pytest.mark.parametrize(("factor", "expected"), [(1.0, []), (1.00001, ["total"])])
def test_a_step_may_sum_less_exactly_but_not_compute_something_else(factor, expected):
    class Total(nn.Module):
        def forward(self, x):
            if len(x) > 1:
                return x.sum(-1)
            total = torch.zeros_like(x[..., 0])
            for term in x.unbind(-1):
                total += term
            return total * factor

    class Rows(nn.Module):
        def __init__(self, at_once):
            super().__init__()
            self.at_once, self.total = at_once, Total()

        def forward(self, x):
            return torch.cat([self.total(rows) for rows in x.split(self.at_once)])

    x = torch.full((2, 8, 3000), 0.1)
    assert 1e-6 < float((Rows(1)(x) / Rows(2)(x) - 1).abs().max()) < 1e-4
    assert faulty(ns.diff(Rows(2), Rows(1), x)) == expected
