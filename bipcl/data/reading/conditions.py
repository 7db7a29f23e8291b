"""Conditions on a column's value, such as `Quantity>0` or `Country=France,Spain`."""

import csv
import re
from typing import NamedTuple

from ...errors import InputError
from .options import Column


class Condition(NamedTuple):
    column: Column
    operator: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        parts = re.fullmatch(r"\s*(.+?)\s*(!=|>=|<=|==?|>|<)\s*(.*?)\s*", str(text))
        if not parts:
            raise InputError(f"The condition {text!r} must be a column, one of = != < <= > >=, and a value.")
        column, operator, value = parts.groups()
        return cls(int(column) if column.isdecimal() else column, operator.replace("==", "="), value)

    @property
    def values(self) -> list[str]:
        """For = and !=: one CSV row, so that a value with a comma can be quoted."""
        return [cell.strip() for cell in next(csv.reader([self.value], skipinitialspace=True), [])] or [""]

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{self.value}"
