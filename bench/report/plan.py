"""The runs of a report."""

import dataclasses
import pathlib
from collections.abc import Iterator

from report.engine_cases import AFTER_GEMM, MOST_ROWS, main_cases, other_cases
from report.machine import ROOT, Machine

KIB, MIB = 1 << 10, 1 << 20
OTHER_COLLECTIVES = ["reduce_scatter", "all_gather", "broadcast", "all_to_all", "sendrecv"]
HIDDEN_SIZES = [4096, 8192]
RESULTS = "{results}"
"""Stands for the file that a run writes."""


@dataclasses.dataclass(frozen=True)
class Run:
    kind: str
    ranks: int
    """0 for the suite whose ranks are threads."""
    command: list[str]
    environment: dict[str, str]
    peer: str = ""
    """The start of an implementation's name, without which the run has failed."""

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.ranks}" if self.ranks else self.kind


@dataclasses.dataclass(frozen=True)
class Plan:
    machine: Machine
    build: pathlib.Path
    is_quick: bool

    def runs(self, rank_counts: list[int]) -> Iterator[Run]:
        for ranks in rank_counts if self.machine.gpus else []:
            yield from self._engines(ranks)
        backend = "cuda" if self.machine.gpus else "host"
        cases = "Peers.EverySixteenBit*" if self.is_quick else "*"
        flags = [f"--gtest_filter={cases}{backend}*", f"--gtest_output=json:{RESULTS}"]
        if not self.is_quick:
            yield Run(
                "suite",
                0,
                [str(self.build / "tests/ub-tests"), *flags],
                self.machine.environment(1),
            )
        for ranks in rank_counts:
            suite = [*self.machine.mpirun(ranks), str(self.build / "mpi_tests/ub-mpi-tests")]
            yield Run("suite", ranks, [*suite, *flags], self.machine.environment(ranks))
            yield from self._all_reduces(ranks)
            yield from self._others(ranks)
            if self.machine.gpus:
                yield from self._pytorch(ranks)

    @property
    def _largest(self) -> int:
        return 64 * KIB if self.is_quick else 64 * MIB

    def _sweep(self, first: int, factor: int) -> str:
        return f"-b {first} -e {self._largest} -f {factor}"

    def _engines(self, ranks: int) -> Iterator[Run]:
        """A peer that is missing fails none of these. The page says why it is missing."""
        for case in [*main_cases(), *other_cases()]:
            words = case.flags(16 if self.is_quick else MOST_ROWS).split()
            words += ["-d", "bfloat16", "-n", "50", "-G", "7"]
            environment = self.machine.environment(ranks)
            if case.variant == AFTER_GEMM:
                environment |= self.machine.room_for_gemms(ranks)
            yield Run(case.kind, ranks, self._command(ranks, words), environment)

    def _command(self, ranks: int, words: list[str]) -> list[str]:
        bench = [*self.machine.mpirun(ranks), str(self.build / "bench/ub-bench")]
        return [*bench, *words, "-J", RESULTS]

    def _bench(
        self,
        kind: str,
        ranks: int,
        flags: str,
        calls: int = 0,
        batches: int = 9,
        is_eager: bool = False,
        **variables: str,
    ) -> Run:
        on_gpu = bool(self.machine.gpus)
        words = flags.split()
        if "-d" not in words:
            words += ["-d", "bfloat16" if on_gpu else "float"]
        words += ["-n", str(calls or (100 if on_gpu else 20))]
        words += ["-G" if on_gpu and not is_eager else "--batches", str(batches)]
        if "--compare" in words:
            words += ["--without", "flashinfer,vllm"]
            words += [] if "--kernel-between" in words else ["--back-to-back"]
        peer = "" if "--compare" not in words else "nccl" if on_gpu else "mpi"
        environment = self.machine.environment(ranks) | variables
        return Run(kind, ranks, self._command(ranks, words), environment, peer)

    def _all_reduces(self, ranks: int) -> Iterator[Run]:
        on_gpu = bool(self.machine.gpus)
        sweep = f"all_reduce {self._sweep(KIB if on_gpu else 8, 2)}"
        yield self._bench("all_reduce", ranks, f"{sweep} --compare")
        yield self._bench("outside", ranks, f"{sweep} --outside-heap")
        # Four sizes to an octave, and three of them an odd number of elements.
        octaves = (self._largest // KIB).bit_length() - 1
        sizes = [
            (KIB << step // 4) * (4 + step % 4) // 4 + ((2 if on_gpu else 4) if step % 4 else 0)
            for step in range(4 * octaves + 1)
        ]
        yield self._bench("fine", ranks, f"all_reduce --sizes {','.join(map(str, sizes))}", 10)
        huge = f"all_reduce --sizes {self._largest},{16 * self._largest} -w 1"
        yield self._bench("huge", ranks, huge, 2, 3)

        few = f"all_reduce --compare --sizes 16K,{'64K' if self.is_quick else '1M'}"
        yield self._bench("between", ranks, f"{few} --kernel-between")
        yield self._bench("rotating", ranks, f"{few} --rotate 100", 100)
        yield self._bench("tail", ranks, few, 10 if on_gpu else 1, 1000)
        if on_gpu:
            yield self._bench("eager", ranks, few, is_eager=True)
            yield self._bench("16-blocks", ranks, f"{sweep} --compare", USERBUFFERS_MAX_BLOCKS="16")
        else:
            for name in ["bfloat16", "half"]:
                yield self._bench(name, ranks, f"{sweep} -d {name}")

    def _others(self, ranks: int) -> Iterator[Run]:
        for collective in OTHER_COLLECTIVES:
            yield self._bench(collective, ranks, f"{collective} {self._sweep(KIB, 4)} --compare")
        for hidden in HIDDEN_SIZES if self.machine.gpus else []:
            rows = f"-b {2 * hidden} -e {2 * hidden * (4 if self.is_quick else 2048)} -f 2"
            fused = f"all_reduce_rms_norm {rows} --hidden {hidden} --quantize fp8-per-token"
            yield self._bench(f"fused-{hidden}", ranks, f"{fused} --compare")
            yield self._bench(f"sharded-{hidden}", ranks, f"{fused} --compare --sharded-residual")

    def _pytorch(self, ranks: int) -> Iterator[Run]:
        if not (self.build / "python/userbuffers").is_dir():
            return
        sweep = [str(ROOT / "bench/pytorch/sweep.py"), "--peers", "symm", "--json", RESULTS]
        sizes = ["--sizes", str(KIB), str(self._largest)] if self.is_quick else []
        environment = self.machine.environment(ranks) | {
            "PYTHONPATH": str(self.build / "python"),
            "CUDA_MODULE_LOADING": "LAZY",  # It has far more kernels than a run uses.
        }
        command = [*self.machine.torchrun(ranks), *sweep, *sizes]
        yield Run("pytorch", ranks, command, environment, "symm")
        few_blocks = environment | {"USERBUFFERS_MAX_BLOCKS": "16"}
        yield Run("pytorch-16-blocks", ranks, command, few_blocks, "symm")
