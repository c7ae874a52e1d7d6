"""Named acoustic features of one window, and their rendering in the LLM's prompt."""
