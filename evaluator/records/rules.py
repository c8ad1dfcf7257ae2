"""The version of the judge's rules, which every verdict records."""

# Raise it with any change that could give the same submission another status or another time.
RULES_VERSION = 8
