"""Moving runs in and out: importing, regrading and exporting."""
