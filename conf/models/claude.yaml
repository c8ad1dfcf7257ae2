claude:
  id: anthropic/claude-sonnet-5
  reasoning_effort: high
  api_key_env: ANTHROPIC_API_KEY
