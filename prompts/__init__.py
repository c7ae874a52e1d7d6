"""Prompt templates, as YAML files that a user can copy and edit."""

from pathlib import Path

PROMPTS_DIRECTORY = Path(__file__).parent
BUILTIN_PROMPT_NAMES = ("default", "paper")
