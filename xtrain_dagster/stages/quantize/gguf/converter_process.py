"""Runs llama.cpp's converter with corrections, which saves writing the file twice.

It needs a process of its own, since the converter brings its own version of the `gguf` package.
The arguments are a JSON file of corrections, the converter's script, and that script's arguments.
"""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def main() -> None:
    corrections = json.loads(Path(sys.argv[1]).read_bytes())
    sys.argv = sys.argv[2:]
    folder = Path(sys.argv[0]).resolve().parent
    sys.path[:0] = [str(folder), str(folder / "gguf-py")]
    gguf, conversion = import_module("gguf"), import_module("conversion")
    write_header = gguf.GGUFWriter.write_header_to_file

    def write_corrected(writer: Any, *arguments: Any, **options: Any) -> None:
        _correct(gguf, writer.kv_data[0], corrections)
        if embeddings := writer.tensors[0].get("token_embd.weight"):
            _pad(gguf, writer.kv_data[0], embeddings.shape[0])
        write_header(writer, *arguments, **options)

    gguf.GGUFWriter.write_header_to_file = write_corrected
    # transformers drops the layers that predict several tokens at once, and keeps their count.
    conversion.ModelBase.no_mtp = True
    if name := corrections["metadata"].get("tokenizer.ggml.pre"):
        conversion.TextModel.get_vocab_base_pre = lambda *_: name
    runpy.run_path(sys.argv[0], run_name="__main__")


def _correct(gguf: Any, metadata: dict[str, Any], corrections: dict[str, Any]) -> None:
    types = gguf.GGUFValueType
    kinds = {bool: types.BOOL, int: types.UINT32, str: types.STRING, list: types.ARRAY}
    for key, value in corrections["metadata"].items():
        metadata[key] = gguf.GGUFValue(value=value, type=kinds[type(value)])
    # An added token that is taken for an ordinary one is no longer found whole in a prompt.
    tokens = metadata["tokenizer.ggml.token_type"].value
    for number, is_special in corrections["added_tokens"]:
        if number < len(tokens) and tokens[number] == gguf.TokenType.NORMAL:
            name = "CONTROL" if is_special else "USER_DEFINED"
            tokens[number] = type(tokens[number])(gguf.TokenType[name])


def _pad(gguf: Any, metadata: dict[str, Any], rows: int) -> None:
    """llama.cpp wants a token for each row of the embeddings, and makers leave spare rows."""
    tokens, kinds = (metadata[f"tokenizer.ggml.{key}"].value for key in ("tokens", "token_type"))
    for number in range(len(tokens), rows):
        text = f"[PAD{number}]"
        tokens.append(text.encode() if isinstance(tokens[0], bytes) else text)
        kinds.append(type(kinds[0])(gguf.TokenType.UNUSED))
        if scores := metadata.get("tokenizer.ggml.scores"):
            scores.value.append(0.0)


if __name__ == "__main__":
    main()
