"""Reads rows from in-memory tables. Iterating directly over a DataFrame or an Arrow table yields its columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rce_hf.utils.errors import InputError


def iterate_records(data: Any) -> Iterable[Any]:
    """Iterate over the rows of an in-memory table.

    Args:
        data: A pandas, Arrow or Polars table, one of its columns, or any other iterable except a mapping.

    Returns:
        A table's rows as dicts or a column's values, with None for missing values. Other iterables are unchanged.
    """
    if isinstance(data, Mapping):
        raise InputError(
            f"Expected rows, but got a {type(data).__name__} with the keys {list(data)!s:.200}. Pass one of its "
            "values, such as dataset['train'], or convert a dict of columns with datasets.Dataset.from_dict."
        )
    if hasattr(data, "notna"):
        return _iterate_pandas_records(data)
    if hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__"):
        return _iterate_arrow_records(data)
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if hasattr(data, "columns") or not is_iterable:
        raise InputError(f"Cannot read rows from a {type(data).__name__}. Convert it to a pandas or Arrow table.")
    return data


def _iterate_pandas_records(data: Any) -> Iterable[Any]:
    data = data.astype(object).where(data.notna(), None)
    if not hasattr(data, "columns"):
        return data
    return (dict(zip(data.columns, row, strict=True)) for row in data.itertuples(index=False, name=None))


def _iterate_arrow_records(data: object) -> Iterator[Any]:
    import pyarrow

    array = pyarrow.chunked_array(data) if hasattr(data, "__arrow_c_stream__") else pyarrow.array(data)
    return (scalar.as_py() for scalar in array)


def select_columns(
    data: Any, columns: Mapping[str, Sequence[str]], needs_column_names: bool = False
) -> Iterator[tuple[Any, ...]]:
    """Select columns from an in-memory table. A missing value is an error.

    Args:
        data: A table or an iterable of rows, as for `iterate_records`.
        columns: Maps each column's name to its aliases. Names are case-insensitive.
        needs_column_names: Whether to reject a row without column names. Otherwise such a row must consist of exactly
            `columns`, in order.

    Yields:
        Each row's cells, in the order of `columns`.
    """
    for row_number, row in enumerate(iterate_records(data), 1):
        if isinstance(row, Mapping) and any(isinstance(key, str) for key in row):
            cells = tuple(_get_cell(row, (name, *aliases), row_number) for name, aliases in columns.items())
        elif needs_column_names:
            raise InputError(f"Row {row_number} has no column names, so {list(columns)} cannot be selected.")
        elif isinstance(row, str) or not isinstance(row, Iterable):
            cells = (row,)
        else:
            cells = tuple(row.values() if isinstance(row, Mapping) else row)
        if len(cells) != len(columns) or any(cell is None for cell in cells):
            raise InputError(f"Row {row_number} needs a value for each of {list(columns)}, but is {row!r:.80}.")
        yield cells


def _get_cell(row: Mapping[Any, Any], names: Sequence[str], row_number: int) -> Any:
    """Get the value of the first of `names` that `row` contains, ignoring case."""
    cell_by_name = {str(key).casefold(): value for key, value in row.items()}
    for name in names:
        if name.casefold() in cell_by_name:
            return cell_by_name[name.casefold()]
    raise InputError(f"Row {row_number} has no column {names[0]!r}. Its columns are {list(row)}.")
