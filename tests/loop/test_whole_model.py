"""Under FSDP or DeepSpeed, a callback that reads the weights on one rank is refused before the first step."""

from unittest import mock

import pytest
from accelerate import Accelerator, DistributedType
from fastai.callback.core import Callback
from harness import distributed, run_ranks
from learners import classifier, weights

from fastai_distmetrics import all as dm


def readers():
    return [dm.DistSaveModel(), dm.DistCheckpoint(), dm.DistEarlyStopping(restore_best=True), dm.RankZero(Callback())]


@pytest.mark.slow
def test_a_model_that_torch_has_sharded():
    def run(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        for cb in readers():
            learn = classifier(cbs=cb)
            fully_shard(learn.model[0], mesh=init_device_mesh("cpu", (2,)))
            with pytest.raises(RuntimeError, match=f"{type(cb).__name__} works with DDP only.* uses FSDP"):
                learn.fit(1)
            assert learn.train_iter == 0

    run_ranks(2, run)


@pytest.mark.slow
def test_accelerates_deepspeed_refuses_only_those_that_read_the_weights():
    def run(rank):
        deepspeed = mock.patch.object(Accelerator, "distributed_type", DistributedType.DEEPSPEED)

        class Switch(Callback):  # DeepSpeed itself is not installed, so the model is prepared as for DDP
            order = 200

            def before_fit(self):
                deepspeed.start()

        for cb in readers():
            with distributed(classifier(cbs=[cb, Switch()])) as learn:
                with pytest.raises(RuntimeError, match="uses DeepSpeed"):
                    learn.fit(1)
                deepspeed.stop()
        with distributed(classifier(cbs=[dm.DistEarlyStopping(), dm.DistStop(), Switch()])) as learn:
            learn.fit(1)
        return learn.train_iter, weights(learn).tolist()

    first, second = run_ranks(2, run)
    assert first == second and first[0] == 2
