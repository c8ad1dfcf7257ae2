"""The stock build: torch's own, with ninja. It decides whatever the fast build cannot."""
