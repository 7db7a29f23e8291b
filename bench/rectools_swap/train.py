"""Trains RecTools' SASRec or BERT4Rec as it comes, in plain torch, and on our ops. Prints a JSON line for each run.

    python -m bench.rectools_swap.train FILE [--loss gBCE] [--epochs 3 --seeds 0 1 2]

FILE has one `user item item …` line a user. Each user's last event is held out, and ranked without the seen items.
Run it in an environment with `rectools[torch]` and `bipcl-kernels`. Each run has a process of its own.
"""

import argparse
import json
import logging
import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import rectools.models
import torch
from pytorch_lightning import Trainer, seed_everything
from rectools.dataset import Dataset

from bipcl_kernels.integrations import rectools as ours

from .plain import PlainModule

CONTENDERS = {
    "SASRec": {
        "bipcl": ours.SASRecModel,
        "plain": partial(rectools.models.SASRecModel, lightning_module_type=PlainModule),
        "stock": rectools.models.SASRecModel,
    },
    "BERT4Rec": {"bipcl": ours.BERT4RecModel, "stock": rectools.models.BERT4RecModel},
}
NEGATIVES = 128


def read(path: Path) -> tuple[Dataset, pd.Series]:
    """All but each user's last event, and those last items by user."""
    sessions = pd.Series([[int(item) for item in line.split()[1:]] for line in path.read_text().splitlines()])
    events = sessions.str[:-1].explode().astype(int).rename_axis("user_id").reset_index(name="item_id")
    events = events.assign(weight=1.0, datetime=pd.to_datetime(events.index, unit="s"))
    return Dataset.construct(events), sessions.str[-1]


def short_trainer(steps: int) -> Trainer:
    return Trainer(
        max_steps=steps,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def run(arguments: argparse.Namespace, contender: str, seed: int) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    dataset, last_items = read(arguments.file)
    seed_everything(seed)
    settings = {"loss": arguments.loss, "n_negatives": NEGATIVES, "epochs": arguments.epochs}
    if arguments.steps:
        settings |= {"get_trainer_func": short_trainer, "get_trainer_func_kwargs": {"steps": arguments.steps}}
    model = CONTENDERS[arguments.model][contender](**settings)
    started = time.perf_counter()
    model.fit(dataset)
    fitted = time.perf_counter()
    result = {
        "data": arguments.file.stem,
        **{name: getattr(arguments, name) for name in ("model", "loss", "epochs", "steps")},
        "contender": contender,
        "seed": seed,
        "threads": torch.get_num_threads(),
        "fit_seconds": round(fitted - started, 2),
        "peak_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2),
    }
    if arguments.steps:
        return result
    lists = model.recommend(last_items.index, dataset, k=10, filter_viewed=True)
    result["recommend_seconds"] = round(time.perf_counter() - fitted, 2)
    ranks = lists["rank"][lists.item_id == lists.user_id.map(last_items)]
    return result | {"ndcg@10": round((1 / np.log2(ranks + 1)).sum() / len(last_items), 5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", choices=CONTENDERS, default="SASRec")
    parser.add_argument("--loss", default="softmax")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, help="stop after so many, and rank nothing")
    parser.add_argument("--only", nargs="+", help="of bipcl, plain and stock")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for seed in arguments.seeds:
            for contender in arguments.only or CONTENDERS[arguments.model]:
                print(json.dumps(pool.submit(run, arguments, contender, seed).result()), flush=True)


if __name__ == "__main__":
    main()
