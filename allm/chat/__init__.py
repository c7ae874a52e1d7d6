"""Conversations about a recording: built-in training tasks, generation and verified replies."""
