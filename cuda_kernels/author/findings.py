"""What `check` reports."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"


@dataclass(frozen=True)
class Finding:
    op: str
    regime: str
    aspect: str
    status: str
    detail: str
    replay: Path | None = None

    def __str__(self) -> str:
        line = f"  {self.regime:<10} {self.aspect:<11} {self.status:<8} {self.detail}"
        return line + (
            f"\n{'':33}cuda-kernels replay {shlex.quote(str(self.replay))}" if self.replay else ""
        )


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    hung: bool = False  # a kernel is still running, so the process cannot end as usual

    @property
    def failures(self) -> list[Finding]:
        return [each for each in self.findings if each.status == FAILED]

    @property
    def ran(self) -> bool:
        """Whether every op's kernels were judged on a GPU."""
        judged = {f.op for f in self.findings if f.aspect == "shapes" and f.status != NOT_RUN}
        return all(each.op in judged for each in self.findings)

    def __str__(self) -> str:
        lines = []
        for op in dict.fromkeys(each.op for each in self.findings):
            lines += [op, *(str(each) for each in self.findings if each.op == op)]
        statuses = [each.status for each in self.findings]
        counts = ", ".join(f"{statuses.count(s)} {s.lower()}" for s in (PASSED, FAILED, NOT_RUN))
        unqualified = "" if self.ran or self.failures else " Not qualified, as kernels did not run."
        return "\n".join([*lines, f"{counts}.{unqualified}"])
