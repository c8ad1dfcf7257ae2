"""An outside coding agent plays an episode: a confined program that can reach only our gateway.

settings -> programs (its command) -> workspace and process -> gateway (dialects, tools) -> episode
"""
