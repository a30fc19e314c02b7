"""`examples/resume.slurm`, against imitations of SLURM's commands that signal as its manual says.

`sbatch --signal=B:` reaches the batch shell alone. `scancel --signal` and the warning of a pre-emption reach the job
steps alone. A plain `scancel` reaches both. `srun` answers SIGTERM by killing its tasks.
"""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from processes import until
from torch.distributed.run import parse_args

SCRIPT = Path(__file__).parents[2] / "examples/resume.slurm"
pytestmark = pytest.mark.slow
COMMANDS = {
    "srun": """
        while [[ $1 == -* ]]; do shift; done
        for node in $(seq "$SLURM_JOB_NUM_NODES"); do "$@" & tasks+=($!); done
        trap 'kill -KILL "${tasks[@]}"' TERM
        echo "${tasks[@]}" > step
        for task in "${tasks[@]}"; do wait "$task" || status=$?; done
        exit $status
    """,
    "scancel": """
        [ "$*" = "--signal=TERM $SLURM_JOB_ID" ] && kill -TERM $(cat step)
    """,
    "scontrol": r"""
        if [ "$*" = "show hostnames gpu[3-4]" ]; then printf 'gpu3\ngpu4\n'; else echo "scontrol $*" >> log; fi
    """,
    "torchrun": """
        trap 'sleep 0.3; echo saved >> log; [ -e complete ]; exit $?' TERM
        echo "$*" >> launches
        until [ -e trained ]; do sleep 0.02; done
    """,
}


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


@contextmanager
def job(nodes, **more):
    """The batch shell, once each node's `torchrun` is under way."""
    Path("bin").mkdir()
    for name, body in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/bash{body}")
        Path("bin", name).chmod(0o755)
    settings = {
        "PATH": f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}",
        "SLURM_JOB_ID": "4812345",
        "SLURM_JOB_NUM_NODES": str(nodes),
        "SLURM_JOB_NODELIST": "gpu3" if nodes == 1 else "gpu[3-4]",
        "SLURM_CPUS_PER_TASK": "8",
    }
    with subprocess.Popen(["bash", SCRIPT], env=os.environ | settings | more, start_new_session=True) as shell:
        try:
            until(lambda: len(lines("launches")) == nodes and lines("step"))
            yield shell
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def signal_the_step():
    for task in lines("step")[0].split():
        os.kill(int(task), signal.SIGTERM)


def test_its_syntax():
    subprocess.run(["bash", "-n", SCRIPT], check=True)


@pytest.mark.parametrize("nodes", [1, 2])
def test_at_the_time_limit_all_nodes_save_and_then_the_job_is_requeued(nodes):
    assert "#SBATCH --signal=B:USR1@" in SCRIPT.read_text()
    with job(nodes) as shell:
        shell.send_signal(signal.SIGUSR1)
        shell.wait(30)
        assert lines("log") == ["saved"] * nodes + ["scontrol requeue 4812345"]


def test_a_run_that_is_complete_just_at_the_time_limit_is_not_requeued():
    with job(1) as shell:
        Path("complete").touch()
        shell.send_signal(signal.SIGUSR1)
        assert shell.wait(30) == 0 and lines("log") == ["saved"]


@pytest.mark.parametrize("reaches_the_shell", [False, True], ids=["pre-empted", "cancelled"])
def test_after_sigterm_the_shell_waits_for_the_save_and_does_not_requeue(reaches_the_shell):
    with job(2) as shell:
        if reaches_the_shell:
            shell.terminate()
        signal_the_step()
        assert shell.wait(30) == 1 and lines("log") == ["saved", "saved"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_torchrun_is_told_where_the_nodes_meet_and_a_complete_run_is_not_requeued(nodes):
    with job(nodes) as shell:
        Path("trained").touch()
        assert shell.wait(30) == 0 and not lines("log")
    (launch,) = set(lines("launches"))
    args = parse_args(launch.split())
    assert (args.standalone, args.nproc_per_node, args.training_script) == (nodes == 1, "2", "examples/resume.py")
    if nodes == 2:
        assert (args.nnodes, args.rdzv_backend, args.rdzv_endpoint) == ("2", "c10d", "gpu3:22345")


def test_a_task_of_an_array_has_its_own_folder_and_port():
    with job(2, SLURM_ARRAY_JOB_ID="4812000", SLURM_ARRAY_TASK_ID="3") as shell:
        Path("trained").touch()
        shell.wait(30)
    args = parse_args(lines("launches")[0].split())
    assert args.rdzv_endpoint == "gpu3:22003" and args.training_script_args[:2] == ["--out", "out/resume/task_3"]
