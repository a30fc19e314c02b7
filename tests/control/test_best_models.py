"""DistSaveModel(keep=), against the weights that each epoch had."""

import numpy as np
import pytest
from learners import On, classifier, raising, scripted, weights

from fastai_distmetrics.all import DistCheckpoint, DistSaveModel

SCORES = [0.5, 0.2, np.nan, 0.7, 0.5, 0.9, 0.8, 0.7]


def learner(folder, *cbs, keep=3):
    return scripted(classifier(path=folder, cbs=[DistSaveModel("score", keep=keep), *cbs]), SCORES)


def files(folder):
    return {path.stem for path in (folder / "models").iterdir()}


@pytest.mark.parametrize(("keep", "epochs"), [(1, [5]), (5, [5, 6, 3, 7, 0]), (9, [5, 6, 3, 7, 0, 4, 1])])
def test_it_keeps_the_best_and_no_other_file(keep, epochs, tmp_path):
    seen = []
    learn = learner(tmp_path, On(after_train=lambda learn: seen.append(weights(learn))), keep=keep)
    learn.fit(2)
    learn.fit(len(SCORES))
    kept = learn.save_model.kept_models
    assert list(kept.values()) == [SCORES[epoch] for epoch in epochs] and files(tmp_path) == set(kept)
    assert learn.save_model.last_saved_path.stem == "model"
    np.testing.assert_array_equal(weights(learn), seen[2 + 5])
    for name, epoch in zip(kept, epochs, strict=True):
        np.testing.assert_array_equal(weights(learn.load(name, with_opt=False)), seen[2 + epoch])


@pytest.mark.slow
def test_a_run_that_resumes_from_before_some_saves_ends_with_the_same_files(tmp_path):
    def start(name, crash_at=None):
        crash = On(99, after_epoch=raising(KeyboardInterrupt, lambda learn: learn.epoch == crash_at))
        learn = learner(tmp_path / name, DistCheckpoint(strict=False), crash)
        learn.fit(len(SCORES))
        return {name: weights(learn.load(name, with_opt=False)).tolist() for name in learn.save_model.kept_models}

    for epoch in (4, 5, 6):
        with pytest.raises(KeyboardInterrupt):
            start("broken", epoch)
    assert start("broken") == start("whole") == start("whole")
    assert files(tmp_path / "broken") == files(tmp_path / "whole")


def test_it_spares_the_users_file_and_a_model_that_another_learner_has_kept(tmp_path):
    first = learner(tmp_path)
    first.save("model_step4")
    first.fit(2)
    second = scripted(classifier(path=tmp_path, cbs=DistSaveModel("score", keep=4)), [0.1, 0.3])
    second.save_model.load_state_dict(first.save_model.state_dict())
    second.fit(2)
    kept = second.save_model.kept_models
    assert list(kept.values()) == [0.5, 0.3, 0.2, 0.1] and files(tmp_path) == {*kept, "model_step4"}


def test_it_needs_a_best_model():
    with pytest.raises(ValueError, match="keep counts the best models"):
        DistSaveModel(keep=2, every_epoch=True)
