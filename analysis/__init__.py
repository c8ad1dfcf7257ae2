"""Parquet tables, metrics, figures and the HTML report."""
