"""One model on several devices: `offload` keeps some of it on the CPU, and `ranks` shares each layer among processes.

`options`, `launch` and `cuts` import no PyTorch, so that what cannot be done is refused before that is loaded.
"""
