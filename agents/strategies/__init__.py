"""How an episode spends its budget."""
