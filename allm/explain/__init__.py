"""Explanations of the audio LLM's verdicts: feature attributions, and rationales that state them."""
