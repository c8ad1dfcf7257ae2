gemini:
  id: gemini/gemini-3.5-flash
  api_key_env: GEMINI_API_KEY
