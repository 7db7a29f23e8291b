"""Questions about Arrow columns."""

from typing import Any

import pyarrow as pa


def is_text(column: Any) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
