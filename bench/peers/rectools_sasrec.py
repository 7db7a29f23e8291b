"""RecTools' SASRec at bipcl's width, for bench/serving.py. Recommends for all users once for each line of input."""

import sys

import pandas as pd
import rectools
from pytorch_lightning import Trainer
from rectools.dataset import Dataset
from rectools.models import SASRecModel


def one_step(**_: object) -> Trainer:
    return Trainer(max_steps=1, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)


def main() -> None:
    events = pd.read_csv(sys.argv[1])
    dataset = Dataset.construct(events.assign(weight=1.0, datetime=pd.to_datetime(events.index, unit="s")))
    model = SASRecModel(
        n_factors=64, n_blocks=1, n_heads=4, session_max_len=20, recommend_torch_device="cpu", get_trainer_func=one_step
    )
    model.fit(dataset)
    users = events.user_id.unique()
    for _ in sys.stdin:
        model.recommend(users, dataset, k=20, filter_viewed=True)
        print(f"done RecTools {rectools.__version__} SASRec", flush=True)


if __name__ == "__main__":
    main()
