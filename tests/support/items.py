"""A small shop whose products' titles say what their buyers like."""

import numpy as np
import pandas as pd

THEMES = ["hiking", "baking", "chess", "garden", "guitar", "yoga", "fishing", "sewing", "camera", "tennis"]
COLOURS = ["red", "blue", "green", "black", "white", "grey"]


def products(per_theme=30, seed=0, prefix="p"):
    rng = np.random.default_rng(seed)
    rows = [
        {
            "item_id": f"{prefix}{theme}{number}",
            "title": f"{rng.choice(COLOURS)} {theme} kit {rng.integers(40)}",
            "category": f"{'Outdoor' if at % 2 else 'Indoor'} > {theme.title()}",
            "price": float(rng.integers(5, 100)),
        }
        for at, theme in enumerate(THEMES)
        for number in range(per_theme)
    ]
    return pd.DataFrame(rows)


def purchases(users=400, per_theme=30, days=100, seed=0, launches=True):
    """Each user keeps to one theme. With `launches`, its products come out one by one, and the newest sell best."""
    rng, rows = np.random.default_rng(seed), []
    for user in range(users):
        for day in rng.choice(days, rng.integers(4, 9), replace=False):
            newest = per_theme // 2 + day * (per_theme // 2 - 2) // days
            number = max(newest - rng.geometric(0.25) + 1, 0) if launches else rng.integers(per_theme)
            time = pd.Timestamp("2024-01-01") + pd.Timedelta(days=day, minutes=user)
            rows.append((f"u{user}", f"p{THEMES[user % len(THEMES)]}{number}", time))
    return pd.DataFrame(rows, columns=["user", "item", "time"]).sort_values("time", ignore_index=True)


def themes_of(item_ids):
    return [next(theme for theme in THEMES if theme in item) for item in item_ids]
