"""RecBole's SINE and GRU4Rec, for bench/peers/run.py.

RecBole cannot split by user, so its models train in a loop here that is like its own: Adam, on every prefix.
"""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from exchange import LISTED, Task
from recbole.config import Config
from recbole.utils import get_model
from torch import Tensor

LENGTH = 20


def prefixes(events: pd.DataFrame, device: torch.device) -> dict[str, Tensor]:
    """For each event, the history that ends with it: oldest first, counted from 1, and filled up with 0."""
    items = torch.tensor(events.item_id.to_numpy() + 1)
    lengths = torch.tensor(events.groupby("user_id").cumcount().to_numpy() + 1).clamp(max=LENGTH)
    places = (torch.arange(len(items)) + 1 - lengths)[:, None] + torch.arange(LENGTH)
    lists = items[places.clamp(max=len(items) - 1)] * (torch.arange(LENGTH) < lengths[:, None])
    columns = {"item_id_list": lists, "item_length": lengths, "item_id": items.roll(-1)}
    return {name: column.to(device) for name, column in columns.items()}


def main() -> None:
    task = Task()
    torch.manual_seed(0)
    np.random.seed(0)
    config = Config(
        task.model, "task", config_dict={"MAX_ITEM_LIST_LENGTH": LENGTH, "train_neg_sample_args": None} | task.settings
    )
    device, n_items = config["device"], int(task.train.item_id.max()) + 2
    model = get_model(task.model)(config, SimpleNamespace(num=lambda _: n_items, item_num=n_items, user_num=1)).to(
        device
    )
    torch.autograd.set_detect_anomaly(False)  # Importing SINE turns it on.
    optimizer = torch.optim.Adam(model.parameters(), config["learning_rate"], weight_decay=config["weight_decay"])
    train, histories = prefixes(task.train, device), prefixes(task.histories, device)
    examples = torch.tensor(np.flatnonzero(task.train.user_id.duplicated(keep="last")))
    last_events = task.histories.drop_duplicates("user_id", keep="last")

    @torch.no_grad()
    def rank(filter_seen: bool) -> np.ndarray:
        found = model.eval().full_sort_predict({name: x[last_events.index.tolist()] for name, x in histories.items()})
        scores = torch.zeros(last_events.user_id.max() + 1, n_items - 1)
        scores[last_events.user_id.tolist()] = found[:, 1:].cpu()
        if filter_seen:
            scores[task.histories.user_id.tolist(), task.histories.item_id.tolist()] = -torch.inf
        return scores.topk(LISTED).indices.numpy()

    task.start_clock()
    while True:
        for batch in examples[torch.randperm(len(examples))].to(device).split(config["train_batch_size"]):
            optimizer.zero_grad()
            model.train().calculate_loss({name: column[batch] for name, column in train.items()}).backward()
            optimizer.step()
        if not task.submit(rank):
            return


if __name__ == "__main__":
    main()
