"""Times how long it takes to read generated titles and to find each item's most alike, and prints a line of JSON.

python bench/titles.py FOLDER 1000000    The table is written to FOLDER, by another process, if it is not there yet.
"""

import argparse
import json
import multiprocessing
import resource
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from bipcl import Interactions, ItemTable
from bipcl.scoring.text import count_text
from bipcl.tools.bench.measure import describe_machine

WORDS, ITEMS_PER_BRAND, CATEGORIES = 100_000, 50, 1000
NEW_SHARE = 0.1


def write_titles(path: Path, n_items: int) -> None:
    """A title is a brand and 4 to 14 words, whose frequencies follow Zipf's law."""
    rng, odds = np.random.default_rng(0), 1 / np.arange(1, WORDS + 1)
    vocabulary = np.array([f"w{number}" for number in range(WORDS)], object)
    lengths = rng.integers(4, 15, n_items)
    words = np.split(rng.choice(vocabulary, lengths.sum(), p=odds / odds.sum()), lengths.cumsum()[:-1])
    brands, categories = rng.integers(n_items // ITEMS_PER_BRAND, size=n_items), rng.integers(CATEGORIES, size=n_items)
    columns = {
        "title": [" ".join([f"brand{brand}", *own]) for brand, own in zip(brands, words, strict=True)],
        "category": [f"All > Aisle{number // 30} > Shelf{number}" for number in categories],
    }
    pd.DataFrame(columns).to_csv(path, index_label="item_id")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("items", type=int)
    arguments = parser.parse_args()
    path, n_items = arguments.folder / f"titles-{arguments.items}.csv", arguments.items
    if not path.exists():
        with multiprocessing.Pool(1) as pool:
            pool.apply(write_titles, (path, n_items))
    ids = pd.RangeIndex(n_items).astype(str)
    sold = ids[: int((1 - NEW_SHARE) * n_items)]
    log = Interactions.from_columns(np.arange(len(sold)) // 10, sold).in_catalogue(ids)

    started = time.perf_counter()
    count_text(ItemTable.read(path), log)
    seconds, gib = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    hardware = describe_machine(torch.device("cpu"))["hardware"]
    print(json.dumps({"items": n_items, "seconds": round(seconds, 1), "gib": round(gib, 2), "hardware": hardware}))


if __name__ == "__main__":
    main()
