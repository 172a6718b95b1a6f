"""Speed and quality measurements against llama.cpp. Run a module with `python -m benchmarks.NAME --help`."""
