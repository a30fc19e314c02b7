"""Pooled reports: how often the interval of a mean over runs holds the truth, and what a summary costs.

A simulated model is right on an item if its skill, the item's ease, and its own luck with that item add up to more
than 0. Its skill varies with the seed, and a seed is partly as lucky in one fold as in the next.
"""

import time
from typing import NamedTuple

import numpy as np
from common import show
from intervals import classes, report
from scipy.stats import norm
from torch.nn import functional as F

from fastai_distmetrics import all as dm
from fastai_distmetrics.reports.file import Contents
from fastai_distmetrics.reports.items import Names
from fastai_distmetrics.reports.labels import Member
from fastai_distmetrics.reports.report import ItemReport
from fastai_distmetrics.reports.statistic import Means

N_TRIALS, N_RESAMPLES = 300, 200
SKILL, OWN_LUCK = 1.2, 0.5


class Design(NamedTuple):
    title: str
    n_folds: int
    n_seeds: int
    n_items: int  # of each fold
    of_seeds: float  # the standard deviation of the skill

    def accuracy(self, skill: float) -> float:
        return float(norm.cdf(skill / (1 + OWN_LUCK**2 + self.of_seeds**2) ** 0.5))


DESIGNS = [
    Design("5 seeds; the items matter most", 1, 5, 200, 0.02),
    Design("5 seeds; both matter", 1, 5, 500, 0.15),
    Design("5 seeds; the seed matters most", 1, 5, 5000, 0.25),
    Design("3 seeds; the items matter most", 1, 3, 1000, 0.02),
    Design("3 seeds; the seed matters most", 1, 3, 5000, 0.25),
    Design("5 folds; the items matter most", 5, 1, 100, 0.02),
    Design("5 folds; the seed matters most", 5, 1, 2000, 0.25),
    Design("5 folds and 2 seeds; the seed matters most", 5, 2, 1000, 0.25),
    Design("5 folds and 5 seeds; the items matter most", 5, 5, 100, 0.02),
    Design("5 folds and 5 seeds; the seed matters most", 5, 5, 1000, 0.25),
]


def recipe(design: Design, skill: float, ease: np.ndarray, rng: np.random.Generator, first_seed: int = 0) -> ItemReport:
    members, n = [], design.n_items
    for seed in range(first_seed, first_seed + design.n_seeds):
        shared = rng.normal(size=design.n_folds if design.n_seeds == 1 else 1)  # without a seed, each fold has its own
        skills = skill + design.of_seeds * (shared + rng.normal(size=design.n_folds)) / 2**0.5
        for fold in range(design.n_folds):
            right = 1.0 * (skills[fold] + ease[fold] + OWN_LUCK * rng.normal(size=n) > 0)
            columns = {"place": np.arange(n), "value": right, "size": np.ones(n)}
            statistics = {"accuracy": Means(columns, {"higher_is_better": True}, None, right.mean())}
            names = Names(list(range(fold * n, (fold + 1) * n)))
            contents = Contents(np.arange(n), names, np.zeros(n), False, {}, statistics)
            members.append(Member(contents, f"{fold},{seed}", {"fold": fold, "seed": seed}))
    return ItemReport(members)


def trial(design: Design, rng: np.random.Generator) -> list[bool]:
    ease = rng.normal(size=(design.n_folds, design.n_items))
    options = {"n_resamples": N_RESAMPLES, "seed": int(rng.integers(2**31))}
    own = recipe(design, SKILL, ease, rng)
    summary = own.summary(**options).iloc[0]
    others = [recipe(design, SKILL, ease, rng), recipe(design, SKILL, ease, rng, 9), recipe(design, 0.9, ease, rng)]
    compared = [own.compare(other, **options).iloc[0] for other in others]
    are_different = [row.low > 0 or row.high < 0 for row in compared]
    return [summary.low <= design.accuracy(SKILL) <= summary.high, *are_different]


def study_coverage(device: str) -> None:
    table, rng = [], np.random.default_rng(0)
    for design in DESIGNS:
        shares = np.mean([trial(design, rng) for _ in range(N_TRIALS)], 0)
        table.append([design.title, f"{design.n_items:,}", *(f"{share:.0%}" for share in shares)])
        print(*table[-1], flush=True)
    headings = ["runs", "items a run", "covered", "equal recipes called different", "the same, with other seeds"]
    show(f"Pooled 95% intervals, in {N_TRIALS} studies each", [*headings, "6 points found"], table)


def study_speed(device: str) -> None:
    pred, y = (each[np.arange(50_000) % len(each)] for each in classes(10, 2))
    contents = report(pred, y, dm.StreamF1(), F.cross_entropy)._members[0].contents
    table = []
    for title, n_folds in [("25 seeds", 1), ("5 folds and 5 seeds", 5)]:
        folds = [Names(list(range(fold * len(y), (fold + 1) * len(y)))) for fold in range(n_folds)]
        runs = [contents._replace(names=folds[i % n_folds], table={"target": y.numpy()}) for i in range(25)]
        start = time.perf_counter()
        for run in runs:
            ItemReport([Member(run)]).summary(n_resamples=500)
        middle = time.perf_counter()
        ItemReport([Member(run, str(i), {"seed": i // n_folds}) for i, run in enumerate(runs)]).summary(n_resamples=500)
        singly, pooled = middle - start, time.perf_counter() - middle
        table.append([title, f"{singly:.1f}", f"{pooled:.1f}", f"{pooled / singly:.2f}"])
    title = "The loss and F1 of 25 runs of 50,000 items, with 500 resamples"
    show(title, ["runs", "one by one, s", "pooled, s", "ratio"], table)
