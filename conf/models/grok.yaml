grok:
  id: xai/grok-4.5
  api_key_env: XAI_API_KEY
