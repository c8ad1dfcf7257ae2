"""Ray: the connection, the actors, and the pools that keep them alive."""
