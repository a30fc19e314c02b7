"""The classes behind `DistCheckpoint` in release 0.2, called as they were then."""

from pathlib import Path

from resumable import Break, noisy_learner, run_script

from fastai_distmetrics.checkpoint.checkpoint_file import CheckpointFile
from fastai_distmetrics.retired_resume import SavedFit, Script, position_of, script_of

FILE = Path("models/checkpoint.pth")


def at_start_of_fit(seed):
    learn = noisy_learner(".", seed=seed, wd=0.1)
    learn.create_opt()
    learn.opt.set_hypers(wd=0.1)
    learn.n_epoch = 1
    return learn


def test_a_script_plans_and_a_saved_fit_loads():
    stopped, _ = run_script(".", lambda learn: [learn.fit(1), learn.fit(1)], Break(14), wd=0.1)
    assert len(script_of(stopped, FILE).descriptions()) == 2

    learn, script = at_start_of_fit(seed=1), Script(CheckpointFile(FILE))
    first = script.plan(learn, True, 1, None)
    assert (first.is_skipped, first.is_superseded, first.is_stand_in) == (True, True, False)
    assert position_of(first.state).stage == "finished" and "fit 1, epoch 0, step 3" in first.news
    script.is_interrupted = False
    fit = SavedFit(learn, script, True, None)
    fit.load_weights()
    assert fit.key("end") == (first.seed, 1, "end") and learn.model[0].weight.equal(stopped.model[0].weight)
    assert Script(CheckpointFile(FILE), is_behind=False).plan(learn, True, 1, None).state is None
