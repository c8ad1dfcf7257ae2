deepseek:
  id: deepseek/deepseek-v4-pro
  api_key_env: DEEPSEEK_API_KEY
