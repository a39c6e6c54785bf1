"""Runs llama.cpp's converter with some metadata set, which saves writing the file twice.

It needs a process of its own, since the converter brings its own version of the `gguf` package.
The arguments are the metadata as JSON, the converter's script, and that script's arguments.
"""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def main() -> None:
    metadata = json.loads(sys.argv[1])
    sys.argv = sys.argv[2:]
    folder = Path(sys.argv[0]).resolve().parent
    sys.path[:0] = [str(folder), str(folder / "gguf-py")]
    gguf, conversion = import_module("gguf"), import_module("conversion")
    write_header, types = gguf.GGUFWriter.write_header_to_file, gguf.GGUFValueType
    kinds = {bool: types.BOOL, int: types.UINT32, str: types.STRING}

    def write_with_metadata(writer: Any, *arguments: Any, **options: Any) -> None:
        for key, value in metadata.items():
            writer.kv_data[0][key] = gguf.GGUFValue(value=value, type=kinds[type(value)])
        write_header(writer, *arguments, **options)

    gguf.GGUFWriter.write_header_to_file = write_with_metadata
    if name := metadata.get("tokenizer.ggml.pre"):
        conversion.TextModel.get_vocab_base_pre = lambda *_: name
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
