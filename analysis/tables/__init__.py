"""The three Parquet tables: their columns, their rows, and how they are written and read."""
