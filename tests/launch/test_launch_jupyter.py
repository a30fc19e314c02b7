"""`dist_launch` in a real Jupyter kernel."""

import re
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from processes import has_ended, noted_pids, until

SETUP = f"""
import sys, time
sys.path[:0] = {sys.path!r}
from pathlib import Path
import torch._dynamo  # or each rank of each launch would
from fastai.callback.progress import ShowGraphCallback
from fastai.metrics import accuracy
from fastai.torch_core import rank_distrib
from learners import On, classifier, table
from processes import note_pids, until
from fastai_distmetrics.all import DistStop, GatherMetrics, PeakMem
from fastai_distmetrics.all import dist_launch

class Trouble(Exception):
    pass

def train(*cbs):
    learn = classifier(metrics=accuracy, quiet=False, cbs=[GatherMetrics(), PeakMem(), *cbs])
    with learn.distrib_ctx():
        learn.fit(3)
    return table(learn)

def fit(*cbs):
    return dist_launch(train, 2, *cbs, cpu=True)
"""


class Cell:
    """Run `code`, and keep its output as a notebook would."""

    def __init__(self, client, code):
        self.client, self.id = client, client.execute(code, stop_on_error=False)
        self.images = set()
        self.displays, self.text, self.error, self.is_done = {}, "", None, False

    def follow(self, enough=lambda cell: False):
        while not (self.is_done or enough(self)):
            message = self.client.get_iopub_msg(timeout=120)
            if message["parent_header"].get("msg_id") != self.id:
                continue
            kind, content = message["msg_type"], message["content"]
            if kind in ("display_data", "update_display_data"):
                self.displays[content["transient"].get("display_id")] = content["data"].get("text/html", "")
                if "image/png" in content["data"]:
                    self.images.add(content["data"]["image/png"])
            elif kind == "stream":
                self.text += content["text"]
            elif kind == "error":
                self.error = content
            self.is_done = content.get("execution_state") == "idle"
        return self

    @property
    def rows(self):
        rows = re.findall("<tr>(.*?)</tr>", "".join(self.displays.values()), re.S)
        return [re.findall("<t[dh]>(.*?)</t[dh]>", row) for row in rows]


def check_the_table_grows_and_the_result_comes_back(client):
    waiting = "On(before_train=lambda learn: learn.epoch and until(Path('go on').exists))"
    cell = Cell(client, f"rows = fit({waiting})").follow(lambda cell: len(cell.rows) == 2)
    assert not cell.is_done and "<progress" in "".join(cell.displays.values())
    Path("go on").touch()
    header, *rows = cell.follow().rows
    assert cell.error is None and cell.text == ""
    assert header[:4] == ["epoch", "train_loss", "valid_loss", "accuracy"] and len(rows) == 3
    returned = Cell(client, "print(*[f\"{row['valid_loss']:.6f}\" for row in rows])").follow()
    assert returned.text.split() == [row[2] for row in rows]


def check_fastais_graph_is_drawn_after_each_epoch(client):
    cell = Cell(client, "%matplotlib inline\nrows = fit(ShowGraphCallback())").follow()
    assert cell.error is None and len(cell.rows) == 1 + 3
    assert len(cell.images) >= 3


def check_an_exception_keeps_its_class_and_its_line(client):
    code = "def fault(learn):\n    if rank_distrib():\n        raise Trouble('on ' + 'purpose')\n"
    cell = Cell(client, code + "fit(On(after_backward=fault))").follow()
    assert cell.error["ename"] == "Trouble" and "on purpose" in cell.error["evalue"]
    assert re.search(r"in fault\s+raise Trouble\('on ' \+ 'purpose'\)", "".join(cell.error["traceback"]))
    caught = Cell(client, "try:\n    fit(On(after_backward=fault))\nexcept Trouble:\n    print('caught')").follow()
    assert caught.text == "caught\n"


def check_an_interrupt_leaves_no_process(manager, client):
    code = """
def stall(learn):
    try:
        note_pids()
        time.sleep(100)
    finally:
        time.sleep(0.5 * rank_distrib())
        Path(f"{rank_distrib()}.tidied").touch()
fit(DistStop(), On(after_backward=stall))
"""
    cell = Cell(client, code)
    until(lambda: len(noted_pids()) == 6)
    manager.interrupt_kernel()
    assert cell.follow().error["ename"] == "KeyboardInterrupt"
    assert all(map(has_ended, noted_pids())) and len(list(Path().glob("*.tidied"))) == 2
    assert Cell(client, "print(len(fit()))").follow().text == "3\n"


@pytest.mark.slow
def test_in_one_kernel():
    """One test, since a kernel takes many seconds to import fastai."""
    manager, client = start_new_kernel(startup_timeout=120)
    try:
        assert Cell(client, SETUP).follow().error is None
        check_the_table_grows_and_the_result_comes_back(client)
        check_fastais_graph_is_drawn_after_each_epoch(client)
        check_an_exception_keeps_its_class_and_its_line(client)
        check_an_interrupt_leaves_no_process(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
