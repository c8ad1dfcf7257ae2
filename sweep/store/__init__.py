"""The run directory: a manifest, frozen problems, journals, tables and a lock. No Ray here."""
