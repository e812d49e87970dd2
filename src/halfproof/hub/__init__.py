"""Hugging Face models and data files to cases, with no code from the user."""
