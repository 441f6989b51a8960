"""Times the reductions of logits and the low-rank update beside unfused calls, as a table."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import tilewright as tw

VOCABULARY, HIDDEN, WIDTH, RANK, ROUNDS = 152064, 1024, 4096, 16, 5


def milliseconds(*contenders: Callable[[], object]) -> list[float]:
    """They take turns, and each one's threads fall asleep before the next starts."""

    def once(contender: Callable[[], object]) -> float:
        time.sleep(0.25)
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < 0.1:
            contender()
            calls += 1
        return elapsed / calls * 1e3

    rounds = [[once(contender) for contender in contenders] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def show(name: str, tokens: int, times: list[float]) -> None:
    cells = " | ".join(f"{one:,.2f}" if one < 10 else f"{one:,.0f}" for one in times)
    print(f"| `{name}` | {tokens} | {cells} | {times[-1] / times[1]:.2f}× |", flush=True)


def reductions(tokens: int, w: Any, packed: Any, quantized: Any) -> None:
    x, targets = torch.randn(tokens, HIDDEN), torch.randint(VOCABULARY, (tokens,))
    loss = partial(torch.nn.functional.cross_entropy, target=targets, reduction="none")
    cases: list[tuple[str, tuple[Any, ...], Callable[[Any], Any]]] = [
        ("linear_logsumexp", (), partial(torch.logsumexp, dim=-1)),
        ("linear_cross_entropy", (targets,), loss),
        ("linear_topk", (40,), partial(torch.topk, k=40)),
    ]
    for name, arguments, then in cases:
        ours = [partial(getattr(tw, name), x, one, *arguments) for one in (quantized, packed, w)]
        theirs = partial(lambda then: then(torch.nn.functional.linear(x, w)), then)
        torch.testing.assert_close(ours[1]()[0], theirs()[0], rtol=1e-4, atol=1e-4)
        show(name, tokens, milliseconds(*ours, theirs))


def low_rank_update(tokens: int) -> None:
    x, w = torch.randn(tokens, WIDTH), torch.randn(WIDTH, WIDTH) / 64
    a, b = torch.randn(RANK, WIDTH) / 64, torch.randn(WIDTH, RANK)
    weights = tw.quantize(w, "q4_0"), tw.pack(w), w
    ours = [partial(tw.linear, x, one, lora=(a, b, 2.0)) for one in weights]

    def theirs() -> Any:
        return torch.addmm(x @ w.T, x @ a.T, b.T, alpha=2.0)

    torch.testing.assert_close(ours[1](), theirs(), rtol=1e-3, atol=1e-3)
    show("linear(lora=)", tokens, milliseconds(*ours, theirs))


if __name__ == "__main__":
    print("| milliseconds | tokens | q4_0 | packed f32 | plain f32 | PyTorch | packed, beside it |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    head = torch.randn(VOCABULARY, HIDDEN) / 32
    forms = head, tw.pack(head), tw.quantize(head, "q4_0")
    for count in (1, 16, 512):
        reductions(count, *forms)
    for count in (1, 16, 512):
        low_rank_update(count)
