"""For `torchrun`: the resume example with forkserver workers, which has its launcher signalled in mid-epoch."""

import multiprocessing
import os
import signal
import sys
import time

import resume


def signal_the_launcher(self):
    if (self.epoch, self.iter, self.opt.frozen_idx) == (0, 0, 0):
        self.dist_stop.every = 3
        if os.environ["RANK"] == "0":
            os.kill(os.getppid(), signal.SIGTERM)
        while self.dist_stop._request is None:
            time.sleep(0.01)
        time.sleep(0.5)  # for a worker's death to be noticed


if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["resume"])
    resume.Preempt.after_backward = signal_the_launcher
    try:
        resume.main(resume.options(sys.argv[1:]))
    except SystemExit as stop:
        print(f"rank {os.environ['RANK']} ended in good order: status {stop.code}", flush=True)
