"""Through `torchrun` and `notebook_launcher`, as users start their ranks."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import launched
import pytest
from accelerate import notebook_launcher
from harness import run_ranks
from learners import assert_same, weights


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def assert_ranks_equal_one_process(folders):
    plain = launched.make_learner(path=folders[0]).load("model", with_opt=False)
    for rank, folder in enumerate(folders):
        outcome = json.loads((folder / f"rank{rank}.json").read_text())
        assert outcome["size"] == 2 and outcome["weights"] == weights(plain).tolist()
        assert_same(outcome["values"], plain.validate())


@pytest.mark.slow
def test_two_torchrun_nodes_with_no_shared_folder(tmp_path):
    folders = [tmp_path / "node0", tmp_path / "node1"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    agents = []
    try:
        for node, folder in enumerate(folders):
            folder.mkdir()
            agents.append(subprocess.Popen([*command, f"--node-rank={node}", launched.__file__], cwd=folder))
        assert [agent.wait(timeout=180) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert_ranks_equal_one_process(folders)
    assert [path.name for path in folders[1].iterdir()] == ["rank1.json"] and Path("node0/history.csv").exists()


@pytest.mark.slow
def test_notebook_launcher(tmp_path):
    def run(rank):
        os.chdir(tmp_path)
        os.environ["ACCELERATE_USE_CPU"] = "1"
        notebook_launcher(launched.train, num_processes=2, use_port=str(free_port()))

    run_ranks(1, run)
    assert_ranks_equal_one_process([tmp_path, tmp_path])
