"""A result as the cells of a table row, for the terminal and the docs alike."""

from typing import Any

from .cases import OURS
from .memory import TOO_LARGE


def best_rival(row: dict[str, Any], clock: str = "ms") -> tuple[str, float] | None:
    """The fastest rival, and how many times longer it takes than bipcl."""
    rivals = {name: ms for name, ms in row[clock].items() if name != OURS}
    name = min(rivals, key=rivals.__getitem__, default=None)
    return None if name is None else (name, rivals[name] / row[clock][OURS])


def size_of(row: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in row["size"].items())


def op_cells(row: dict[str, Any]) -> dict[str, str]:
    ms, memory, busy = row["ms"], row["extra_mib"], row.get("busy_ms")
    rivals = [f"{name} {short(value)}" for name, value in ms.items() if name != OURS]
    rivals += [f"{name} {'too large' if why == TOO_LARGE else 'absent'}" for name, why in row["absent"].items()]
    return {
        "size": size_of(row),
        "dtype": row["dtype"],
        "pass": "both" if row["backward"] else "forward",
        "ms": short(ms[OURS]),
        "rivals' ms": ", ".join(rivals) or "too large",
        "speed-up": _speed_up(row, "ms"),
        **({"busy ms": short(busy[OURS]), "busy speed-up": _speed_up(row, "busy_ms")} if busy else {}),
        **({"roofline": f"{row['floor_ms'] / (busy or ms)[OURS]:.0%}"} if "floor_ms" in row else {}),
        "extra MiB, ours / formula": " / ".join(f"{value:.1f}" for value in list(memory.values())[:2]),
    }


def strongest_plain(row: dict[str, Any]) -> tuple[str, float]:
    """The fastest form of the plain model, and its milliseconds."""
    return min(((name, ms) for name, ms in row["step_ms"].items() if name.startswith("plain")), key=lambda x: x[1])


def step_cells(row: dict[str, Any]) -> dict[str, str]:
    step, test = row["step_ms"], row["test_seconds"]
    rivals = [f"{name.removeprefix('plain ')} {short(ms)}" for name, ms in step.items() if name.startswith("plain ")]
    rivals += [f"{name.removeprefix('plain ')} absent" for name in row.get("absent", ())]
    compiled = f"; {short(step['bipcl compiled'])} compiled" if "bipcl compiled" in step else ""
    raced_others = any(name.startswith("plain ") for name in step)
    return {
        "model": f"{row['model']}, {row['preset']} preset",
        "data": row["data"],
        "ours, ms": f"{short(step[OURS])} in {row['dtype']}, {short(step['bipcl float32'])} in float32" + compiled,
        "plain, ms": "; ".join([f"eager {short(step['plain'])}", *rivals]),
        "against the strongest": f"{strongest_plain(row)[1] / step[OURS]:.1f}×" if raced_others else "not raced",
        "against eager": f"{step['plain'] / step[OURS]:.1f}×",
        "test, plain / ours": f"{short(test['plain'])} / {short(test[OURS])} s ({test['plain'] / test[OURS]:.1f}×)",
        "graph": f"{row['prepare_seconds']:.2f} s",
        "process": f"{row['process_gib']:.1f} GiB",
    }


def _speed_up(row: dict[str, Any], clock: str) -> str:
    return f"{rival[1]:.2f}×" if (rival := best_rival(row, clock)) else "–"


def short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
