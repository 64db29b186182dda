"""CSV that a spreadsheet opens safely. Every CSV file is made here."""

import csv
import io
from collections.abc import Iterable

FORMULA_SIGNS = ("=", "+", "-", "@")


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    """UTF-8. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")  # a file's name may not be Unicode


def _cell(value: object) -> object:
    is_formula = isinstance(value, str) and value.lstrip().startswith(FORMULA_SIGNS)
    return f"'{value}" if is_formula else value
