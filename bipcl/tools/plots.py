"""Pictures of what a model has learnt. They need the `plots` extra."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.holdout import Holdout
from ..data.split import history_lengths
from ..errors import InputError, import_extra
from ..scoring.fitted import Fitted
from ..storage.files import replacing

SHOWN_ITEMS = 1500
CONCENTRATION = 50
"""Of the von Mises kernel, which is about 8° wide."""


@torch.inference_mode()
def plot_intents(models: dict[str, Fitted], path: Path) -> None:
    """The density of the items' intent vectors by angle, in the plane that holds most of them."""
    figure, grid = _new_figure(path, (7, 4)), np.linspace(-np.pi, np.pi, 361)
    axes = figure.subplots()
    for name, fitted in models.items():
        vectors = fitted.scorer.model.item_intent_vectors()
        if not vectors.any():
            raise InputError(f"The model in {name} was trained without intents.")
        angles, uniformity = spread_of(vectors[_some_items(fitted)].cpu())
        kernels = np.exp(CONCENTRATION * (np.cos(grid[:, None] - angles) - 1)) / scipy.special.i0e(CONCENTRATION)
        axes.plot(np.degrees(grid), kernels.mean(1), label=f"{name}: uniformity {uniformity:.2f}")
    axes.axhline(1, color="gray", linestyle=":", label="even spread")
    axes.set(xlabel="angle, degrees", ylabel="density, against an even spread", xlim=(-180, 180), ylim=(0, None))
    axes.set_xticks(range(-180, 181, 90))
    _save(figure, axes, path)


def spread_of(vectors: Tensor) -> tuple[np.ndarray, float]:
    """Angles from the mean direction, and Wang and Isola's uniformity: 0 if all agree, near -4 if spread evenly.

    The vectors are not centred, which would hide that they share a direction.
    """
    units = F.normalize(vectors, dim=1)
    plane = F.pad(units @ torch.linalg.svd(units, full_matrices=False).Vh[:2].T, (0, 1))
    points = torch.complex(plane[:, 0], plane[:, 1])
    return (points * points.sum().conj()).angle().numpy(), torch.pdist(units).square().mul(-2).exp().mean().log().item()


def plot_user(fitted: Fitted, user: Hashable, k: int, path: Path) -> None:
    """t-SNE of the items, with a user's history, the last fifth of their events, and the list made without those."""
    figure, (_, events) = _new_figure(path, (7, 6.5)), fitted.known_users([user])
    cut = history_lengths(events.lengths)
    if not len(case := Holdout.cut(events, cut, events.lengths)):
        raise InputError(f"User {user!r} has fewer than two events that the model knows.")
    history, targets = (
        case.histories.items[-fitted.scorer.model.settings.max_history :],
        case.targets.items[:SHOWN_ITEMS],
    )
    listed = fitted.scorer.rank(case.histories, k, fitted.filter_seen)[1][0]
    listed = listed[listed >= 0]
    items = np.unique(np.concatenate([history, targets, listed, _some_items(fitted)]))
    tsne = import_extra("sklearn.manifold", "plots").TSNE(perplexity=min(30, len(items) - 1), random_state=0)
    points = tsne.fit_transform(F.normalize(fitted.scorer.item_vectors[items.tolist()], dim=1).cpu().numpy())

    def at(chosen: np.ndarray) -> np.ndarray:
        return points[np.searchsorted(items, chosen)].T

    axes = figure.subplots()
    axes.scatter(*points.T, s=4, color="lightgray", label="other items")
    axes.plot(*at(history), "o-", linewidth=0.6, color="tab:blue", label="history, numbered from the oldest")
    for number, point in enumerate(at(history).T, 1):
        axes.annotate(str(number), point, xytext=(4, 4), textcoords="offset points", color="tab:blue")
    axes.scatter(*at(listed), s=70, facecolors="none", edgecolors="tab:orange", label=f"top {len(listed)}")
    learnt = fitted.learnt_counts[fitted.user_codes([user])] > cut
    axes.scatter(
        *at(targets), s=90, marker="*", color="tab:red", label="targets" + " (learnt in training)" * learnt.item()
    )
    axes.set_title(f"User {user}: {case.hits(listed[None]).sum()} of {len(targets)} targets listed", parse_math=False)
    axes.set(xticks=[], yticks=[])
    _save(figure, axes, path)


def _some_items(fitted: Fitted) -> np.ndarray:
    return np.random.default_rng(0).permutation(fitted.scorer.model.n_items)[:SHOWN_ITEMS]


def _new_figure(path: Path, size: tuple[float, float]) -> Any:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"The picture's name must end in .png, .svg or .pdf, got {path.name}.")
    return import_extra("matplotlib.figure", "plots").Figure(size, layout="constrained")


def _save(figure: Any, axes: Any, path: Path) -> None:
    for text in axes.legend().get_texts():
        text.set_parse_math(False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)
