"""The type of an attribute column, which its values suggest unless `[attributes]` declares it."""

import re
from collections.abc import Iterable
from typing import Any

from .cells import AmbiguousNumber, is_missing, read_number
from .options import DecimalMark

_LEADING_ZERO = re.compile(r"0\d")  # a postcode or a product code, not an amount
_MOST_NAMES = 10_000


def suggested_type(cell: Any, is_text: bool, decimal: DecimalMark | None) -> str | None:
    """`is_text`: the file has no types of its own. Elsewhere a string is a category, as in the API."""
    cell = cell.strip() if isinstance(cell, str) else cell
    if cell is None or is_missing(cell):
        return None
    if isinstance(cell, bool) or (is_text and cell.lower() in ("true", "false")):
        return "boolean"
    if isinstance(cell, str) and (not is_text or _LEADING_ZERO.match(cell)):
        return "category"
    try:
        return "number" if isinstance(read_number(cell, decimal), int | float) else "category"
    except ValueError as error:
        return "number" if isinstance(error, AmbiguousNumber) else "category"


def agreed_types(suggestions: Iterable[tuple[str, str]]) -> dict[str, str]:
    """One type for each name. Where its values disagree, it is a category."""
    types: dict[str, str] = {}
    for name, type in suggestions:
        if name in types or len(types) < _MOST_NAMES:
            types[name] = type if types.get(name, type) == type else "category"
    return types
