"""Reads labels from tables, lists and tar shards.

`layout.open_layout` takes these steps:

1. `finding` lists the files that may hold labels.
2. `text_formats`, `parquet` or `tars` reads each file into a `Table` of text.
3. `selection` chooses the tables with labels, and `columns` the role of each column.
4. `precedence` decides between those tables and any class folders beside them.
5. `side_tables` adds the splits and groups that other tables give.
6. `assembly` checks every row, and builds a `TableDataset`.
"""
