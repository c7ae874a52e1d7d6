"""The audio LLM as a detector, and the steps that train it."""
