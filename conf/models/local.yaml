# Any OpenAI-compatible server, such as vLLM or llama.cpp. After "openai/" comes the name that it serves.
local:
  id: openai/local
  api_base: http://127.0.0.1:8000/v1
