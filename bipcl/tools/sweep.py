"""Trains several variants of a recipe, with several seeds each, and compares them user by user."""

import dataclasses
import hashlib
import itertools
import json
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..data.interactions import Interactions
from ..data.item_table import ItemTable, table_fingerprint
from ..data.sources import events_of, load_split
from ..data.split import Split
from ..errors import InputError
from ..evaluation.metrics import paired_half_width, per_user, summarize
from ..progress import ProgressBar
from ..storage.files import replacing, write_atomically
from ..training.fit import fit
from ..training.recipe import Recipe

Variants = dict[str, dict[str, Any]]
PARTS = ("valid", "test")


def grid(values: dict[str, list[Any]]) -> Variants:
    """Every combination."""
    combinations = (dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values()))
    return {" ".join(f"{name}={value}" for name, value in changes.items()): changes for changes in combinations}


def sweep(
    recipe: Recipe,
    data: Interactions | Split,
    variants: Variants,
    seeds: int,
    folder: Path,
    jobs: int,
    show_progress: bool,
    items: ItemTable | None = None,
) -> pd.DataFrame:
    """A row for each variant, also written to sweep.csv. Finished runs are kept in `folder` and not repeated."""
    if min(seeds, jobs) < 1:
        raise InputError("A sweep needs at least one seed and one job.")
    for name in {"split", "baskets", "cutoffs"}.intersection(itertools.chain(*variants.values())):
        raise InputError(f"A sweep cannot vary `{name}`: its variants are compared in the same way.")
    settings = recipe.settings_for(events_of(data))
    split = load_split(data, settings.split, settings.baskets)
    identity = [
        events_of(data).fingerprint(),
        split.fingerprint(),
        *([] if items is None else [table_fingerprint(items)]),
    ]
    recipes, files = {}, {name: list[Path]() for name in variants}
    for seed, (name, changes) in itertools.product(range(recipe.seed, recipe.seed + seeds), variants.items()):
        run = dataclasses.replace(recipe, seed=seed, overrides=recipe.overrides | changes | {"refit": False})
        key = json.dumps([identity, run.model_name, seed, vars(run.settings_for(split, items is not None))])
        files[name].append(file := folder / f"run-{hashlib.sha256(key.encode()).hexdigest()[:16]}.npz")
        recipes[file] = run

    folder.mkdir(parents=True, exist_ok=True)
    missing = {file: run for file, run in recipes.items() if not file.exists()}
    done = len(recipes) - len(missing)
    with ProgressBar("sweep", "run", len(recipes), done, show_progress) as bar:
        for _ in _train_all(missing, split, items, jobs):
            bar.advance(1)
            bar.report(len(recipes), f"{len(recipes) - bar.done} to go")
    runs = {name: [dict(np.load(file)) for file in paths] for name, paths in files.items()}
    table = pd.DataFrame([{"variant": name} | _compare(own, next(iter(runs.values()))) for name, own in runs.items()])
    write_atomically(folder / "sweep.csv", table.to_csv(index=False, float_format="%.5g").encode())
    return table


def format_sweep(table: pd.DataFrame, k: int) -> str:
    def cells(name: str, sign: str = "") -> list[str]:
        return [f"{value:{sign}.4f} ±{margin:.3f}" for value, margin in table[[name, f"{name} ±"]].to_numpy()]

    columns: dict[str, Any] = {}
    for part in PARTS:
        columns |= {f"{part} recall@{k}": cells(f"{part} recall@{k}"), f"{part} gain": cells(f"{part} gain@{k}", "+")}
    columns |= {name: cells(f"test {name}") for name in (f"ndcg_paper@{k}", f"hr@{k}")}
    columns |= {name: table[name].round().astype(int).tolist() for name in ("best_step", "train_seconds")}
    note = "Means over seeds. A gain is in recall, over the first row, user by user. ± is half a 95% interval."
    return f"{pd.DataFrame(columns, index=table.variant.tolist()).to_string()}\n\n{note} Choose by `valid`."


def _train_all(recipes: dict[Path, Recipe], split: Split, items: ItemTable | None, jobs: int) -> Iterator[None]:
    arguments = (recipes.values(), itertools.repeat(split), itertools.repeat(items), recipes)
    if jobs == 1:
        yield from map(_train, *arguments)
        return
    threads = max(1, torch.get_num_threads() // jobs)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (threads,)) as pool:
        yield from pool.map(_train, *arguments)


def _train(recipe: Recipe, split: Split, items: ItemTable | None, file: Path) -> None:
    """Keeps each held-out user's metrics."""
    fitted = fit(recipe, split, items=items)
    split, metrics = split.in_catalogue(fitted.item_ids), fitted.metrics
    results = {name: metrics[name] for name in ("best_step", "train_seconds")}
    for part, holdout in zip(PARTS, (split.valid, split.test), strict=True):
        _, lists = fitted.scorer.rank(holdout.histories, max(fitted.settings.cutoffs), metrics["filter_seen"])
        results |= {
            f"{part} {name}": values for name, values in per_user(lists, holdout, fitted.settings.cutoffs).items()
        }
    for name, of_part in metrics.get("alone", {}).items():
        results |= {f"test {metric}, {name} alone": x for metric, x in of_part["test"].items() if "@" in metric}
    with replacing(file) as target:
        np.savez_compressed(target, **results)


def _compare(runs: list[dict[str, Any]], first_runs: list[dict[str, Any]]) -> dict[str, float]:
    own, first = ({name: np.mean([run[name] for run in of], axis=0) for name in of[0]} for of in (runs, first_runs))
    row: dict[str, float] = {"seeds": len(runs)} | {name: float(own[name]) for name in own if not own[name].ndim}
    for part in PARTS:
        summary = summarize(
            {name: values for name, values in own.items() if name.startswith(f"{part} ") and values.ndim}
        )
        for name, margin in summary["intervals"].items():
            row |= {name: summary[name], f"{name} ±": margin}
        for name in (name for name in own if name.startswith(f"{part} recall@") and own[name].ndim):
            gains, label = own[name] - first[name], name.replace("recall", "gain")
            row |= {label: gains.mean(), f"{label} ±": paired_half_width(gains) if gains.any() else 0.0}
    return row
