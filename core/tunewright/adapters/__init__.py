"""LoRA adapters and base models: finding, checking and converting them, in NumPy."""
