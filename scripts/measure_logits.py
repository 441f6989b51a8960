"""Times the reductions of logits and the low-rank update beside unfused calls, and writes that
into this CPU's logits.csv."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from figure_files import Record, merge_records, ratio, setting

import tilewright as tw
from tilewright._tools.host import describe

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


def record_of(name: str, tokens: int, times: list[float]) -> Record:
    columns = ("q4_0_ms", "packed_f32_ms", "plain_f32_ms", "PyTorch_ms")
    cells = {column: f"{one:.2f}" for column, one in zip(columns, times, strict=True)}
    return {"row": f"{name} {tokens}", **cells, "speedup": ratio(times[-1] / times[1])}


def reductions(tokens: int, w: Any, packed: Any, quantized: Any) -> Iterator[Record]:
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
        yield record_of(name, tokens, milliseconds(*ours, theirs))


def low_rank_update(tokens: int) -> Record:
    x, w = torch.randn(tokens, WIDTH), torch.randn(WIDTH, WIDTH) / 64
    a, b = torch.randn(RANK, WIDTH) / 64, torch.randn(WIDTH, RANK)
    weights = tw.quantize(w, "q4_0"), tw.pack(w), w
    ours = [partial(tw.linear, x, one, lora=(a, b, 2.0)) for one in weights]

    def theirs() -> Any:
        return torch.addmm(x @ w.T, x @ a.T, b.T, alpha=2.0)

    torch.testing.assert_close(ours[1](), theirs(), rtol=1e-3, atol=1e-3)
    return record_of("linear(lora=)", tokens, milliseconds(*ours, theirs))


def main() -> None:
    head = torch.randn(VOCABULARY, HIDDEN) / 32
    forms, counts = (head, tw.pack(head), tw.quantize(head, "q4_0")), (1, 16, 512)
    records = [record for count in counts for record in reductions(count, *forms)]
    records += map(low_rank_update, counts)
    machine = describe()
    own = setting(machine, {"PyTorch": str(torch.__version__)})
    print("Wrote", merge_records(machine["isa"], "logits", (record | own for record in records)))


if __name__ == "__main__":
    main()
