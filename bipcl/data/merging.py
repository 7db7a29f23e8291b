"""How a newer log relates to the events that a model has learnt."""

import numpy as np

from ..errors import InputError
from .interactions import Interactions, positions_in
from .sequences import Integers, Sequences, stable_order
from .split import Holdout


def occurrences(keys: Integers, among: Integers) -> Integers:
    """How often each of `keys` occurs in `among`."""
    among = np.sort(among)
    return np.searchsorted(among, keys, "right") - np.searchsorted(among, keys, "left")


def aligned(old: Interactions, new: Interactions) -> Sequences:
    """The old events of each of the new log's users, in the new log's item codes."""
    users = positions_in(old.user_ids, new.user_ids)
    sequences = old.sequences.take(users, 0, np.where(users >= 0, old.sequences.lengths[users], 0))
    return sequences.recoded(positions_in(new.item_ids, old.item_ids))


def is_new(old: Interactions, new: Interactions) -> np.ndarray:
    """For each event of the new log: whether its user has now had that item more often than in the old one."""
    keys = new.sequences.pair_keys()
    order = stable_order(keys)
    earlier = np.empty_like(order)
    earlier[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return earlier >= occurrences(keys, aligned(old, new).pair_keys())


def whole_log(old: Interactions, new: Interactions, append: bool | None) -> Interactions:
    """`new` if it is the whole log again; `old` followed by `new` if it holds only what has happened since."""
    if append is None:
        repeated = int(np.count_nonzero(~is_new(old, new))) / len(old)
        if 0.2 < repeated < 0.8:
            raise InputError(
                f"The log repeats {repeated:.0%} of the model's events. If it holds only new events, pass --append "
                "(append=True); if it is the whole log, pass --no-append (append=False)."
            )
        append = repeated <= 0.2
    if not append:
        return new
    frames = [log.to_frame() for log in (old, new)]
    if not frames[0].dtypes.equals(frames[1].dtypes):
        frames = [frame.astype(str) for frame in frames]
    users, items = (np.concatenate([frame[name] for frame in frames]) for name in ("user_id", "item_id"))
    return Interactions.from_columns(users, items)


def first_new_events(old: Interactions, new: Interactions) -> Holdout:
    """For each user with a history, the first event after the last one that `old` has."""
    sequences = new.sequences
    known = np.flatnonzero(~is_new(old, new))
    owners = sequences.owners()[known]
    starts = np.zeros(len(sequences), np.int64)
    np.maximum.at(starts, owners, known + 1 - sequences.offsets[owners])
    return Holdout.cut(sequences, starts, np.minimum(starts + 1, sequences.lengths))


def unlearnt(holdout: Holdout, learnt: Sequences) -> Holdout:
    """Without the users for whom a target is among the `learnt` events, which are given for every user."""
    keys = holdout.targets.pair_keys()
    leaked = occurrences(keys, learnt.take(holdout.users).pair_keys()) > occurrences(
        keys, holdout.histories.pair_keys()
    )
    return holdout.take(np.flatnonzero(holdout.targets.keep(leaked).lengths == 0))
