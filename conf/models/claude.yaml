claude:
  id: anthropic/claude-sonnet-5
  api_key_env: ANTHROPIC_API_KEY
