"""Labels that come in rows: tables, plain lists and tar shards. `layout` is the way in."""
