"""The episode loop, the model client, tools, prompts and journal events."""
