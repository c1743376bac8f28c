"""Reports each test as GoogleTest does, so that one count covers both. Only rank 0 does so."""

import os

RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
VERDICTS = {"passed": "      OK", "skipped": " SKIPPED", "failed": " FAILED "}


def pytest_report_teststatus(report):
    if report.when != "call" and report.passed:
        return None
    is_first = all(os.environ.get(name, "0") == "0" for name in RANK_VARIABLES)
    line = f"\n[ {VERDICTS[report.outcome]} ] {report.nodeid} ({report.duration * 1000:.0f} ms)\n"
    return report.outcome, line if is_first else "", report.outcome.upper()
