"""A file of real data is the same data wherever it was kept: its rows name it PATH#HASH."""

import pyarrow as pa

from gemmexp.results.columns import distinct, mapped


def with_copies_named_alike(*tables: pa.Table) -> list[pa.Table]:
    """Files of equal contents get one of their paths, so that their rows can be joined on `data`."""
    names = {name for table in tables for name in distinct(table["data"])[0].to_pylist() if name and "#" in name}
    by_hash = {name.rpartition("#")[2]: name for name in sorted(names, reverse=True)}
    if len(by_hash) == len(names):
        return list(tables)

    def renamed(table: pa.Table) -> pa.Table:
        column = mapped(table["data"], lambda name: by_hash[name.rpartition("#")[2]] if name in names else name)
        return table.set_column(table.column_names.index("data"), "data", column.cast(table["data"].type))

    return list(map(renamed, tables))
