"""The table that ends a run."""

from typing import Any

import pandas as pd


def format_table(metrics: dict[str, Any]) -> str:
    rows = {}
    for part in ("valid", "test"):
        rows[part, metrics["model"]] = metrics[part]
        rows |= {(part, name): figures[part] for name, figures in metrics["baselines"].items()}
    table = pd.DataFrame.from_dict(rows, orient="index").to_string(float_format="{:.4f}".format)
    seen = "removed from" if metrics["filter_seen"] else "kept in"
    return f"{table}\nThe whole catalogue is ranked; seen items are {seen} the ranking."
