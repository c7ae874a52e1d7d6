"""The audio LLM's transformers classes: config, model and processor."""
