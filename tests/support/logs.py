"""Small logs with something to learn."""

import numpy as np
import pandas as pd

from bipcl import Interactions
from bipcl.data.sequences import Sequences

TINY = {"dim": 16, "intents": 8, "feed_forward": 32, "batch_size": 32, "negatives": 2, "max_history": 6}


def sequences(*lists):
    return Sequences.from_lengths([item for items in lists for item in items], [len(items) for items in lists])


def ring_walks(users=200, items=100, seed=0):
    """Each user walks round a ring of items, one or two places at a time."""
    rng = np.random.default_rng(seed)
    steps = (rng.integers(1, 3, rng.integers(4, 12)) for _ in range(users))
    return {
        f"u{user}": [f"i{at % items}" for at in rng.integers(items) + walk.cumsum()] for user, walk in enumerate(steps)
    }


def repeating_walks(users=200, items=300, seed=0):
    """Seven events in ten repeat one of the user's earlier events; the others go some way further round a ring."""
    rng, walks = np.random.default_rng(seed), {}
    for user in range(users):
        walk = [rng.integers(items)]
        for _ in range(rng.integers(6, 30)):
            walk.append(rng.choice(walk) if rng.random() < 0.7 else (walk[-1] + rng.geometric(0.02)) % items)
        walks[f"u{user}"] = [f"i{item}" for item in walk]
    return walks


def as_events(walks):
    return Interactions.from_columns(
        *zip(*((user, item) for user, walk in walks.items() for item in walk), strict=True)
    )


def write_split_folder(folder, walks):
    lines = [" ".join([user, *walk]) + "\n" for user, walk in walks.items()]
    tenth = len(lines) // 10
    folder.mkdir(exist_ok=True)
    for name, part in {"test": lines[:tenth], "valid": lines[tenth : 2 * tenth], "train": lines[2 * tenth :]}.items():
        (folder / f"{name}.txt").write_text("".join(part))
    return folder


def shop(customers=120, items=80, days=60, seed=0, basket_size=3):
    """A frame of baskets. Customers come back every few days, mostly for their own favourites."""
    rng, rows = np.random.default_rng(seed), []
    for customer in range(17_800, 17_800 + customers):
        favourites = rng.choice(items, 6, replace=False)
        for day in np.flatnonzero(rng.random(days) < 0.15):
            time = pd.Timestamp("2024-01-01") + pd.Timedelta(days=day, minutes=customer % 600)
            basket = [*rng.choice(favourites, basket_size - 1, replace=False), rng.integers(items)]
            rows += [(customer, 100 + item, time) for item in basket]
    return pd.DataFrame(rows, columns=["user", "item", "time"]).sort_values("time", kind="stable", ignore_index=True)


def themed_shop(customers=60, days=60, seed=0, skew=0.0):
    """A frame of baskets, each with five of a random theme's eight items. Half of them end with a bag."""
    rng, rows, odds = np.random.default_rng(seed), [], np.arange(1.0, 41) ** -skew
    for day, customer in np.argwhere(rng.random((days, customers)) < 0.2):
        theme = rng.choice(40, p=odds / odds.sum())
        time = pd.Timestamp("2024-01-01") + pd.Timedelta(days=day, minutes=customer)
        basket = [f"t{theme}-{item}" for item in rng.choice(8, 5, replace=False)] + ["bag"] * rng.integers(2)
        rows += [(f"c{customer}", item, time) for item in basket]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


def histories(events):
    return events.to_frame().groupby("user_id").item_id.agg(list).to_dict()
