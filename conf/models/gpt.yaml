gpt:
  id: openai/gpt-5.2
  api_key_env: OPENAI_API_KEY
