"""Between GGUF files and Hugging Face's libraries: `transformers` models with packed weights, and LoRA adapters."""
