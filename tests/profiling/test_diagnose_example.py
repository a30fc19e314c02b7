"""`examples/diagnose.py` names each of its three faults, on 2 ranks."""

import re
import sys

import pytest
from hanging import run_until_exit


@pytest.mark.slow
def test_each_fault_is_named():
    def run(rank):
        import diagnose

        sys.stdout = sys.stderr
        diagnose.main(diagnose.options(["--out", ".", "--timeout", "2", "--abort"]))

    outcome = run_until_exit(2, run)
    first, second = outcome.errors
    assert re.search("on rank 1.* learn.keeper.penalties grew by 40 MiB.*detach them", first)
    assert "out of memory on rank 1, at epoch 1, validation step 7" in second and "StreamRMSE" in second
    assert re.match(r"Rank 1 has been in Upload.after_batch \(diagnose.py:\d+\) .* epoch 1, step 2", outcome.headline)
    assert outcome.codes == [1, 1]
