"""A run as one self-contained HTML page."""

from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from ..data.sequences import Sequences
from ..scoring.fitted import Fitted
from . import table

EXAMPLES, SHOWN_ITEMS = 4, 5


def render_report(fitted: Fitted) -> str:
    metrics, curve = fitted.metrics, fitted.metrics["curve"]
    curves = {"loss": "Training loss", "recall": "Validation recall@20"} if curve else {}
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        metrics=metrics,
        opening=table.opening(metrics),
        bars=_bars(metrics),
        remarks=[
            *table.describe_repeats(metrics),
            *table.describe_new_items(metrics),
            *table.describe_catalogue(metrics),
            *table.footnotes(metrics),
        ],
        changes=table.describe_changes(metrics["update"]) if "update" in metrics else "",
        time=table.describe_time(metrics, metrics.get("seconds", {})),
        completion=table.completion_table(metrics),
        tables=table.metric_tables(metrics),
        charts=[_chart(curve, key, title) for key, title in curves.items()],
        examples=_examples(fitted),
        settings={"preset": fitted.preset, "seed": fitted.seed, **vars(fitted.settings)},
    )


def _bars(run: dict[str, Any]) -> list[dict[str, Any]]:
    """Each ranker's recall and its interval, also in percent of the chart's width."""
    metric, rows = f"recall@{run['cutoffs'][0]}", table.main_rows(run)
    values = {name: (row[metric], row["intervals"][metric]) for name, row in rows.items()}
    scale = 100 / max((value + margin for value, margin in values.values()), default=1)
    return [
        {
            "name": name,
            "kind": "model" if name == run["model"] else "baseline" if name in run["baselines"] else "part",
            "value": value,
            "margin": margin,
            "width": scale * value,
            "low": scale * max(value - margin, 0),
            "high": scale * (value + margin),
        }
        for name, (value, margin) in values.items()
    ]


def _chart(curve: list[dict[str, float]], key: str, title: str) -> dict[str, Any]:
    """Points in a box of 100 by 100, with y downward."""
    steps, values = (np.array([point[name] for point in curve]) for name in ("step", key))
    heights = (values - values.min()) / (np.ptp(values) or 1)
    points = list(zip((100 * steps / steps[-1]).round(1), (100 - 100 * heights).round(1), strict=True))
    low, high = (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" for value in (values.min(), values.max()))
    return {"title": title, "points": points, "low": low, "high": high, "last_step": steps[-1]}


def _examples(fitted: Fitted) -> list[dict[str, Any]]:
    """What goes with the items that sell best. The report shows no user, and no user's events."""
    if fitted.completer is None:
        return []

    def labelled(codes: np.ndarray) -> list[dict[str, Any]]:
        names = [""] * len(codes) if fitted.item_names is None else fitted.item_names[codes]
        return [{"id": item, "name": name} for item, name in zip(fitted.item_ids[codes].tolist(), names, strict=True)]

    given = fitted.scorer.popular.order[:EXAMPLES]
    _, lists = fitted.completer.rank(Sequences.of_each(given), SHOWN_ITEMS, filter_seen=True)
    return [
        {"given": labelled(item), "listed": labelled(items[items >= 0])}
        for item, items in zip(given[:, None], lists, strict=True)
    ]
