"""A run as one self-contained HTML page."""

from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from ..scoring.fitted import Fitted
from .table import describe_changes, footnotes, metric_tables, opening

EXAMPLES, SHOWN_ITEMS = 4, 6


def render_report(fitted: Fitted) -> str:
    metrics, curve = fitted.metrics, fitted.metrics["curve"]
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        metrics=metrics,
        opening=opening(metrics),
        changes=describe_changes(metrics["update"]) if "update" in metrics else "",
        tables=metric_tables(metrics),
        footnotes=footnotes(metrics),
        charts=[
            _chart(curve, *named)
            for named in (("loss", "Training loss"), ("recall", "Validation recall@20 of the network alone"))
            if curve
        ],
        examples=_examples(fitted),
        settings={"preset": fitted.preset, "seed": fitted.seed, **vars(fitted.settings)},
    )


def _chart(curve: list[dict[str, float]], key: str, title: str) -> dict[str, Any]:
    """Points in a box of 100 by 100, with y downward."""
    steps, values = (np.array([point[name] for point in curve]) for name in ("step", key))
    heights = (values - values.min()) / (np.ptp(values) or 1)
    points = list(zip((100 * steps / steps[-1]).round(1), (100 - 100 * heights).round(1), strict=True))
    return {"title": title, "points": points, "low": values.min(), "high": values.max(), "last_step": steps[-1]}


def _examples(fitted: Fitted) -> list[dict[str, Any]]:
    events = fitted.events

    def labelled(codes: np.ndarray) -> list[dict[str, Any]]:
        return [{"id": item, "name": events.item_names.get(item, "")} for item in events.item_ids[codes].tolist()]

    users = np.unique(np.linspace(0, len(events.user_ids) - 1, EXAMPLES).astype(int))
    _, lists = fitted.scorer.rank(fitted.histories.take(users), SHOWN_ITEMS, fitted.filter_seen)
    return [
        {
            "user": events.user_ids[user],
            "history": labelled(events.sequences[user][-SHOWN_ITEMS:]),
            "recommended": labelled(items[items >= 0]),
        }
        for user, items in zip(users, lists, strict=True)
    ]
