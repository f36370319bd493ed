"""Grouping and picking on whole Arrow columns, since a report may have a million rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gemmexp.results.schema import Row, json_object

Indices = NDArray[np.intp]
"""Row numbers, with -1 for no row."""
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def distinct(column: pa.ChunkedArray) -> tuple[pa.Array, Indices]:
    """The column's values, null last, and each row's index into them. Some values may belong to no row."""
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if not pa.types.is_dictionary(array.type):
        array = array.dictionary_encode()
    values = pa.concat_arrays([array.dictionary, pa.nulls(1, array.dictionary.type)])
    return values, array.indices.fill_null(len(values) - 1).to_numpy().astype(np.intp)


def group_ids(table: pa.Table, names: Sequence[str], within: Indices | None = None) -> Indices:
    """Numbers the rows that agree in `names` and in `within`, from 0 in order of first appearance."""
    ids = np.zeros(len(table), np.intp) if within is None else within
    for name in names:
        values, codes = distinct(table[name])
        if int(ids.max(initial=0)) * len(values) >= 2**62:
            ids = renumbered(ids)
        ids = ids * len(values) + codes
    return renumbered(ids)


def renumbered(ids: Indices) -> Indices:
    return pa.array(ids).dictionary_encode().indices.to_numpy().astype(np.intp)


def least(ids: Indices, scores: Floats) -> Indices:
    """For each group, its first row with the lowest score. Rows that score NaN take no part."""
    lowest = np.full(ids.max(initial=-1) + 1, np.nan)
    np.fmin.at(lowest, ids, scores)
    rows = np.flatnonzero(scores == lowest[ids])
    found = np.full(len(lowest), len(ids))
    np.minimum.at(found, ids[rows], rows)
    return np.where(found == len(ids), -1, found)


def firsts(ids: Indices) -> Indices:
    return least(ids, np.zeros(len(ids)))


def at(values: Floats, rows: Indices) -> Floats:
    """`values[rows]`, with NaN for no row."""
    return np.append(values, np.nan)[rows]


def largest(ids: Indices, values: Floats) -> Floats:
    return at(values, least(ids, -values))


def count(ids: Indices, mask: Mask) -> Indices:
    return np.bincount(ids[mask], minlength=ids.max(initial=-1) + 1)


def geometric_mean(ids: Indices, values: Floats) -> Floats:
    """Of each group's positive values; NaN if it has none."""
    known = values > 0
    counts = count(ids, known)
    logs = np.bincount(ids[known], np.log(values[known]), minlength=len(counts))
    return np.exp(logs / np.where(counts, counts, np.nan))


def listed(ids: Indices, texts: pa.Array | pa.ChunkedArray, groups: int) -> pa.Array:
    """Each group's texts, in their order, with commas between; null if it has none."""
    ends = np.cumsum(np.bincount(ids, minlength=groups))
    ordered = pa.chunked_array(texts.cast(pa.string()).fill_null("")).take(np.argsort(ids, kind="stable"))
    lists = pa.LargeListArray.from_arrays(np.append(0, ends), ordered.combine_chunks())
    return pc.if_else(np.diff(ends, prepend=0) > 0, pc.binary_join(lists, ", "), None)


def numbers(table: pa.Table, name: str) -> Floats:
    """Null becomes NaN."""
    return table[name].cast(pa.float64(), safe=False).to_numpy()


def flags(table: pa.Table, name: str) -> Mask:
    return table[name].fill_null(False).to_numpy()


def among(table: pa.Table, name: str, *wanted: str) -> Mask:
    values, codes = distinct(table[name])
    return pc.is_in(values, pa.array(wanted, pa.string())).to_numpy(zero_copy_only=False)[codes]


def mentions(table: pa.Table, name: str, text: str) -> Mask:
    values, codes = distinct(table[name])
    return pc.match_substring(values, text).fill_null(False).to_numpy(zero_copy_only=False)[codes]


def mapped(column: pa.ChunkedArray, function: Callable[[Any], str | None]) -> pa.Array:
    """Calls `function` once for each distinct value, None included."""
    values, codes = distinct(column)
    used = np.flatnonzero(np.bincount(codes, minlength=len(values)))
    texts = pa.array([function(value) for value in values.take(used).to_pylist()], pa.string())
    return texts.dictionary_encode().take(np.searchsorted(used, codes))


def extra_is(table: pa.Table, key: str, value: bool = True) -> Mask:
    """The rows whose `extra` has this value under `key`."""
    values, codes = distinct(table["extra"])
    found = np.zeros(len(values), bool)
    for index in np.flatnonzero(pc.match_substring(values, key).fill_null(False)):
        found[index] = json_object(values[index].as_py(), "extra").get(key) is value
    return found[codes]


def pick(table: pa.Table, names: Sequence[str], rows: Indices) -> dict[str, pa.ChunkedArray]:
    """These columns at these rows, with nulls for no row."""
    taken = table.select(names).take(pa.array(rows, mask=rows < 0))
    return dict(zip(names, taken.columns, strict=True))


def decoded(table: pa.Table) -> pa.Table:
    """Dictionary-encoded text as plain text."""
    columns = [column.cast(pa.string()) if pa.types.is_dictionary(column.type) else column for column in table.columns]
    return pa.table(columns, names=table.column_names)


def rows_of(table: pa.Table) -> list[Row]:
    """Several times faster than `to_pylist` on dictionary-encoded text."""
    rows: list[Row] = decoded(table).to_pylist()
    return rows


def distinct_rows(table: pa.Table, names: Sequence[str]) -> list[Row]:
    """Each combination of these columns' values, in the order of `group_ids`."""
    return rows_of(table.select(names).take(firsts(group_ids(table, names))))


def tabulate(columns: dict[str, Any]) -> pa.Table:
    """A table of Arrow and NumPy arrays, in which NumPy's NaN is null."""
    return pa.table(
        {
            name: pa.array(column, from_pandas=True) if isinstance(column, np.ndarray) else column
            for name, column in columns.items()
        }
    )
