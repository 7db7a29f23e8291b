"""DuckDB, imported on first use. Paths, names and values reach it only as parameters."""

import re
from typing import Any

import pyarrow as pa

from ...errors import InputError


def query(sql: str, parameters: dict[str, Any] | None = None, **tables: pa.Table) -> pa.Table:
    """The result, in the order of its source."""
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        for name, table in tables.items():
            connection.register(name, table)
        try:
            return connection.sql(sql, params=parameters).to_arrow_table()
        except (duckdb.InvalidInputException, duckdb.ConversionException, duckdb.BinderException, OSError) as error:
            cause = str(error).partition("Possible")[0].partition("Try ")[0]
            cause = re.sub(r' in file "[^"]*",', "", cause)  # The file is a temporary copy.
            cause = re.sub(r"\n\s*file = .*", "", cause, flags=re.DOTALL)
            raise InputError(" ".join(cause.removeprefix("Invalid Input Error:").split())[:500]) from error
