grok:
  id: xai/grok-4.5
  reasoning_effort: high
  api_key_env: XAI_API_KEY
