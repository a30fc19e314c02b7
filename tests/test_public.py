"""What the docs let a program rely on. A change to `public.txt` that is no addition needs a line in the changelog."""

import importlib
import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest

from fastai_distmetrics import all as dm

LISTED = Path(__file__).with_name("public.txt").read_text().splitlines()
SHOWN_PATHS = {  # in the example cells of release 0.3
    "checkpoint.checkpoint": ["DistCheckpoint"],
    "loop.callback": ["LoopCallback"],
    "metrics.counts": ["StreamF1", "StreamPrecision", "StreamRecall"],
    "recording.history": ["read_history"],
    "recording.log_rows": ["LogRows"],
    "recording.logger": ["HistoryLogger"],
    "recording.named_run": ["NamedRun"],
}


def as_listed(name):
    """With its arguments and their defaults, if it has any."""
    found = attrgetter(name)(dm)
    func = found.__init__ if inspect.isclass(found) else found
    if not inspect.isfunction(func):
        return name
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(func).parameters.values() if p.name != "self"]
    return name + re.sub(r"<function (\w+) at \w+>|<Signals\.(\w+): \d+>", r"\1\2", str(inspect.Signature(bare)))


def test_the_public_names_and_their_arguments():
    names = [line.partition("(")[0] for line in LISTED]
    assert {name for name in names if "." not in name} == set(dm.__all__)
    assert [as_listed(name) for name in names] == LISTED


def test_the_paths_that_the_docs_have_shown():
    for path, names in SHOWN_PATHS.items():
        module = importlib.import_module(f"fastai_distmetrics.{path}")
        assert [getattr(module, name) for name in names] == [getattr(dm, name) for name in names]


@pytest.mark.parametrize("module", ["vision.all", "text.all", "tabular.all", "collab", "distributed"])
def test_no_name_of_fastai_is_shadowed(module):
    assert not set(dm.__all__) & set(vars(importlib.import_module(f"fastai.{module}")))
