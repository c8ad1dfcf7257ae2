# One reply, with no tools and no feedback.
single_turn:
  max_turns: 1
  tools: [none]
