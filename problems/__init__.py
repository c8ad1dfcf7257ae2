"""Problem files: finding, loading, input helpers and the built-in suite."""
