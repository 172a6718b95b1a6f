"""Makes GGUF files: checkpoint conversion, recipes, importance matrices and calibration."""
