"""Upload of models to the Hugging Face Hub."""
