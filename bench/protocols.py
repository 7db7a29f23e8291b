"""Runs the default settings under the protocols of docs/accuracy.md that `bipcl sweep` does not cover.

python bench/protocols.py last-event FILE    FILE has one `user item item …` line a user
python bench/protocols.py next-month FILE    FILE is Online Retail's invoices
python bench/protocols.py later-tenth FILE   FILE is an event log with a column `timestamp`

With --items FILE the model gets that item table, and with --item-name COLUMN the log's own names.
"""

import argparse
import json
import statistics
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from bipcl import Interactions, Recommender
from bipcl.data.holdout import Holdout
from bipcl.data.ids import positions_in
from bipcl.evaluation.protocol import Asked
from bipcl.evaluation.results import compare
from bipcl.tools.bench.measure import describe_machine


def last_event(path: str, model: Recommender, text: dict[str, Any]) -> dict[str, Any]:
    """Petrov et al.: train on all but each user's last event, remove seen items, and drop unseen targets."""
    log = Interactions.read(path)
    seconds = _fit(model, log.first(log.sequences.lengths - 1).to_frame(), **text)
    fitted, lengths = model.fitted, log.sequences.lengths
    test = Holdout.cut(log.sequences, lengths - 1, lengths).recoded(positions_in(fitted.item_ids, log.item_ids))
    test = test.take(test.targets.keep(test.targets.items < len(fitted.trained_ids)).lengths.nonzero()[0])
    protocol = Asked(True, (10,), all_users=True).protocol_for(fitted)
    results = compare(fitted.scorer, fitted.learnt_events(), None, test, protocol, fitted.items)
    return _summary(dict(results), "ndcg@10", model) | {"seconds": seconds}


def next_month(path: str, model: Recommender, text: dict[str, Any]) -> dict[str, Any]:
    """Without guests and returns, train on all but the last 30 days, and test returning customers on those."""
    log = pd.read_csv(path, dtype={"StockCode": str}, parse_dates=["InvoiceDate"])
    is_later = log.InvoiceDate >= log.InvoiceDate.max() - pd.Timedelta(days=30)
    seconds = _fit(model, log[~is_later], item="StockCode", time="InvoiceDate", where="Quantity>0", **text)
    return _on_later_events(model, log[is_later]) | {"seconds": seconds}


def later_tenth(path: str, model: Recommender, text: dict[str, Any]) -> dict[str, Any]:
    """Train on the events up to the 90th percentile of time, and test returning users on the others."""
    log = pd.read_csv(path)
    is_later = log.timestamp > log.timestamp.quantile(0.9)
    seconds = _fit(model, log[~is_later], **text)
    return _on_later_events(model, log[is_later]) | {"seconds": seconds, "data": Path(path).parent.name}


def _fit(model: Recommender, log: pd.DataFrame, **reading: Any) -> float:
    started = time.perf_counter()
    model.fit(log, **reading)
    return time.perf_counter() - started


def _on_later_events(model: Recommender, later: pd.DataFrame) -> dict[str, Any]:
    results = model.evaluate(later)
    return _summary(results, "recall@20", model) | {
        "reported": model.metrics["verdict"],
        "verdict": results["verdict"],
        "completion": results["completion"] | _product_pages(model),
    }


def _product_pages(model: Recommender) -> dict[str, float]:
    """The share of all items' lists that hold the most listed item, and the median time for a basket of three."""
    items = model.fitted.item_ids.tolist()
    pages = model.complete({item: [item] for item in items})
    baskets = [{"cart": items[at : at + 3]} for at in range(1000)]
    seconds = [timeit.timeit(partial(model.complete, basket), number=1) for basket in baskets]
    return {"top_item_share": pages.item_id.value_counts().max() / len(items), "ms": 1000 * statistics.median(seconds)}


def _recommend_ms(model: Recommender) -> float:
    """The median time of a call for one user."""
    calls = [partial(model.recommend, [user]) for user in model.events.user_ids[:1000].tolist()]
    return 1000 * statistics.median(timeit.timeit(call, number=1) for call in calls)


def _summary(results: dict[str, Any], metric: str, model: Recommender) -> dict[str, Any]:
    rankers = {"both": results, **results["alone"], **results["baselines"]}
    values = {name: of["test"][metric] for name, of in rankers.items()}
    return {
        "metric": metric,
        "values": values,
        "items": {name: value for name, value in results["test"].items() if "item" in name or "novelty" in name},
        "has_blend": model.metrics["has_blend"],
        "recommend_ms": _recommend_ms(model),
        "phases": {name: round(seconds, 2) for name, seconds in model.metrics["seconds"].items()},
        "steps": model.metrics["steps"],
        "best_step": model.metrics["best_step"],
    }


def main() -> None:
    protocols = {"last-event": last_event, "next-month": next_month, "later-tenth": later_tenth}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("protocol", choices=protocols)
    parser.add_argument("data")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--items")
    parser.add_argument("--item-name")
    arguments = parser.parse_args()
    run = {"protocol": arguments.protocol, "data": Path(arguments.data).name.partition(".")[0], "seed": arguments.seed}
    text = {name: value for name in ("items", "item_name") if (value := getattr(arguments, name))}
    model = Recommender(seed=arguments.seed, device="cpu")
    run |= {"has_text": bool(text)} | protocols[arguments.protocol](arguments.data, model, text)
    print(json.dumps(run | {"hardware": describe_machine(torch.device("cpu"))["hardware"]}))


if __name__ == "__main__":
    main()
