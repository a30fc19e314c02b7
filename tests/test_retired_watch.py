"""Release 0.2's reports still give that release's verdicts."""

import pytest

from fastai_distmetrics.retired_watch import Report, verdict
from fastai_distmetrics.watchdog.stacks import Place


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"run": 1, "idle": 9, "place": Place("the loader")}, "Rank 1 has been in the loader for 9 s."),
        ({"run": 1, "silent": True}, "Rank 1 does not answer: it is frozen or dead."),
        ({"run": 1, "gone": True, "exits": {"1": ["at epoch 2", "Stay."]}}, "Rank 1 has left the fit at epoch 2."),
        ({}, "Rank 1 has never reported: not there yet, or without a DistWatchdog."),
    ],
)
def test_a_verdict_from_reports(fields, said):
    reports = [Report(0, run=1, place=Place("the model", collective="barrier")), Report(1, **fields)]
    reports = [Report.loads(report.dumps()) for report in reports]
    assert verdict(reports).splitlines()[0] == f"{said} Rank 0 waits for it in barrier."
    assert [report.answers for report in reports] == [True, "place" in fields]
