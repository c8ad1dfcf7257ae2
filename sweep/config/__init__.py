"""From files, groups and overrides to a typed, validated config."""
