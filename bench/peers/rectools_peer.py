"""RecTools' SASRec, HSTU, EASE and most popular, for bench/peers/run.py."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from exchange import LISTED, Task
from pytorch_lightning import Trainer, seed_everything
from rectools import models
from rectools.dataset import Dataset


def quiet_trainer(**_: object) -> Trainer:
    return Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)


SEQUENTIAL = {"n_factors": 64, "session_max_len": 20, "get_trainer_func": quiet_trainer}
MODELS = {
    "SASRec": partial(models.SASRecModel, **SEQUENTIAL),
    "HSTU": partial(models.HSTUModel, **SEQUENTIAL, relative_time_attention=False),
    "EASE": models.EASEModel,
    "popular": partial(models.PopularModel, popularity="n_interactions"),
}


def as_dataset(events: pd.DataFrame) -> Dataset:
    return Dataset.construct(events.assign(weight=1.0, datetime=pd.to_datetime(np.arange(len(events)), unit="s")))


def main() -> None:
    task = Task()
    seed_everything(0)
    # The held-out users come after the training users, so that both datasets number the items alike.
    first, users = task.train.user_id.max() + 1, task.histories.user_id.unique()
    train = as_dataset(task.train)
    everyone = as_dataset(pd.concat([task.train, task.histories.assign(user_id=task.histories.user_id + first)]))
    model: Any = MODELS[task.model](**task.settings)

    def rank(filter_seen: bool) -> np.ndarray:
        table = model.recommend(users + first, everyone, LISTED, filter_seen, on_unsupported_targets="ignore")
        lists = np.full((users.max() + 1, LISTED), -1)
        lists[table.user_id - first, table["rank"] - 1] = table.item_id
        return lists

    task.start_clock()
    if task.model in ("EASE", "popular"):
        model.fit(train)
        task.submit(rank)
        return
    while model.fit_partial(train, min_epochs=1, max_epochs=1) and task.submit(rank):
        pass


if __name__ == "__main__":
    main()
