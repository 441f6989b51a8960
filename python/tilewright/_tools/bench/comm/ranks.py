"""What each of the two ranks runs. The first writes the results into the job's folder."""

import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from tilewright._tools import placement
from tilewright._tools.bench.comm import backends, operators
from tilewright._tools.bench.comm.jobs import Job
from tilewright._tools.bench.comm.operators import Work
from tilewright._tools.bench.comm.report import ALONE, FUSED, SHAPED, SHARED, UNSHAPED, Row
from tilewright._tools.bench.layer_problems import agrees
from tilewright._tools.bench.peers import pytorch
from tilewright._tools.bench.race import Contender, race, repeating


@dataclass
class _Together(Contender):
    """A contender whose time is the slower rank's, so that both ranks make equally many calls."""

    judges: Any = None

    def time(self, calls: int) -> float:
        self.judges.barrier()
        return float(self.judges.all_gather(np.array([super().time(calls)])).max())


class _Rank:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._judges = self.team = tw.dist.Team.from_env(600)
        if job.over_tcp:
            self.team = tw.dist.Team.from_env(600, host=str(self.team.rank))
        nodes = placement.read_nodes(os.sched_getaffinity(0))
        os.sched_setaffinity(0, placement.deal(nodes, 2)[self.team.rank])
        tw.set_num_threads(job.threads)
        self.versions: dict[str, str] = {}
        self._mpi: list[backends.Unfused] = []
        self._torch = pytorch.find(job.threads) if job.peers else None
        if self._torch is not None:
            store = (Path(job.folder) / "gloo").as_uri()
            self._torch.torch.distributed.init_process_group(
                "gloo", store, rank=self.team.rank, world_size=2
            )
            self.versions[backends.Gloo.name] = self._torch.version
        if job.peers and job.under_mpirun:
            with contextlib.suppress(ImportError):
                self._mpi = [mpi := backends.Mpi(self.team)]
                self.versions[mpi.name] = mpi.version

    def close(self) -> None:
        if self._torch is not None:  # Otherwise torch's threads may abort the process as it exits.
            self._torch.torch.distributed.destroy_process_group()

    def _contender(self, name: str, calls: list[Callable[[], Any]]) -> Contender:
        return _Together(
            name, repeating(lambda copy: calls[copy]()), len(calls), judges=self._judges
        )

    def _rivals(self, operator: str, dtype: str) -> Iterator[backends.Unfused]:
        yield from self._mpi
        if self._torch is not None:
            packs = {False, operator != "all_reduce" and self._torch.prepacks(dtype)}
            for way in itertools.product(packs, {False, operator == "matmul_reduce_scatter"}):
                yield backends.Gloo(self.team, self._torch, *way)

    def _calls(
        self, work: Work, dtype: str, on: backends.Unfused | None
    ) -> list[Callable[[], Any]]:
        """Returns a call for each copy of the weights. Without a backend, the calls are fused."""
        copies = operators.weights_for(self.team.rank, dtype, *work.shapes)
        if on is None:
            return [functools.partial(work.fused, work.x, *(w for _, w in own)) for own in copies]
        x = on.array(work.x.copy())
        return [
            functools.partial(work.unfused, on, x, *(on.weights(*w, 2 * len(x)) for w in own))
            for own in copies
        ]

    def _checked(self, work: Work, dtype: str, others: list[backends.Unfused]) -> list[Contender]:
        """Returns the contenders, the fused call first, after checking that the others match it."""
        fused = self._calls(work, dtype, None)
        contenders, result = [self._contender(FUSED, fused)], fused[0]().astype(np.float64)
        for on in others:
            calls = self._calls(work, dtype, on)
            theirs = on.numpy(calls[0]())
            if theirs.shape != result.shape or (result.size and not agrees(theirs, result, dtype)):
                raise ValueError(f"{on.name} and the fused call gave different results")
            contenders.append(self._contender(on.name, calls))
        return contenders

    def _race(self, link: str, case: tuple[str, int, str], contenders: list[Contender]) -> Row:
        race(contenders, [], self._job.rounds)
        slowest_first = sorted(contenders, key=lambda contender: -contender.timing.seconds)
        return Row(
            link, *case, {contender.name: list(contender.samples) for contender in slowest_first}
        )

    def on_one_host(self, operator: str, size: int, dtype: str) -> Iterator[Row]:
        plain = operator == "all_reduce"
        work = (operators.all_reduce if plain else operators.OPERATORS[operator])(
            self.team, size, dtype
        )
        others = [backends.Unfused(self.team)][plain:] + list(self._rivals(operator, dtype))
        yield self._race(SHARED, (operator, size, dtype), self._checked(work, dtype, others))

    def _alone(self, work: Work, dtype: str) -> list[Contender]:
        """Returns one contender for the unfused calls' products, and one for their transfers."""
        on = backends.Unfused(self.team)
        products: list[Callable[[], Any]] = []
        for call in self._calls(work, dtype, on):
            transfers: list[Callable[[], Any]] = []
            on.products, on.transfers = products, transfers
            call()
        communicate = [lambda: [transfer() for transfer in transfers]]
        return [
            self._contender(*alone) for alone in zip(ALONE, (products, communicate), strict=True)
        ]

    def _shape(self, rate: float | None, sent: int = 0) -> None:
        """Limits this namespace's loopback to `rate` bytes a second, with only small bursts."""
        self._judges.barrier()
        burst = min(max(sent // 32, 3200), 1 << 18)
        words = "pfifo" if rate is None else f"tbf rate {rate:.0f}bps burst {burst} limit 64mb"
        if self.team.rank == 0:
            mtu = 65536 if rate is None else min(burst // 2, 65536)
            subprocess.run(f"ip link set lo mtu {mtu}".split(), check=True)
            subprocess.run(f"tc qdisc replace dev lo root {words}".split(), check=True)
        self._judges.barrier()

    def between_hosts(self, operator: str, size: int, dtype: str) -> Iterator[Row]:
        work = operators.OPERATORS[operator](self.team, size, dtype)
        self._shape(None)
        fused, _ = self._checked(work, dtype, [backends.Unfused(self.team)])
        compute, communicate = self._alone(work, dtype)
        yield self._race(UNSHAPED, (operator, size, dtype), [fused, compute, communicate])

        before = _bytes_on_loopback()
        communicate.time(1)
        sent = int(self._judges.all_gather(np.array([_bytes_on_loopback() - before])).max())
        wanted = 0.75 * compute.timing.seconds
        rate = sent / wanted
        for _ in range(2):
            self._shape(rate, sent)
            communicate.time(1)
            rate *= communicate.time(2) / wanted
        self._shape(rate, sent)
        for contender in (fused, compute, communicate):
            contender.samples.clear()
        row = self._race(SHAPED, (operator, size, dtype), [fused, compute, communicate])
        yield replace(row, rate=rate)
        if self._job.trace:
            with tw.trace(self._job.trace) if self.team.rank == 0 else contextlib.nullcontext():
                fused.run(0, 2)


def _bytes_on_loopback() -> int:
    lines = Path("/proc/net/dev").read_text().replace(":", " ").splitlines()
    return next(int(words[1]) for words in map(str.split, lines) if words[0] == "lo")


def main() -> None:
    warnings.simplefilter("ignore", FutureWarning)  # PyTorch renames its collectives.
    job = Job(**json.loads(sys.argv[1]))
    rank = _Rank(job)
    measure = rank.between_hosts if job.over_tcp else rank.on_one_host
    rows = [asdict(row) for case in job.cases for row in measure(*case)]
    rank.close()
    if rank.team.rank == 0:
        job.results.write_text(json.dumps({"rows": rows, "peers": rank.versions}))


if __name__ == "__main__":
    main()
