"""A station owns one device, through a judge process that it starts, watches and replaces."""
