# Through the Responses API: chat completions drop the model's reasoning between tool calls.
gpt:
  id: openai/responses/gpt-5.2
  reasoning_effort: high
  api_key_env: OPENAI_API_KEY
