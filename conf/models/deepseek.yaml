deepseek:
  id: deepseek/deepseek-v4-pro
  reasoning_effort: high
  api_key_env: DEEPSEEK_API_KEY
