"""The rationales of models with format version 1, whose `writer.safetensors` may hold a user's own wording."""
