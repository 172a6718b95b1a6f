"""A script: runs llama.cpp's converter on each folder given, which needs no tokenizer, and writes theirs.gguf there."""

import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    source = Path(os.environ["NYBBLE_LLAMA_CPP_SOURCE"])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    import conversion
    import gguf

    for folder in map(Path, sys.argv[1:]):
        config = json.loads((folder / "config.json").read_text())
        stub = folder / "tokenizer.json"  # Gemma's converter counts its tokens
        stub.write_text(json.dumps({"model": {"vocab": [0] * config["vocab_size"]}, "added_tokens": []}))
        converter = conversion.get_model_class(config["architectures"][0])
        converter.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
        conversion.get_model_class("LlamaForCausalLM").set_vocab = converter.set_vocab
        converter(folder, gguf.LlamaFileType.ALL_F32, folder / "theirs.gguf", eager=True).write()
        stub.unlink()
