"""What llama.cpp's converter would make of a model, read from its source: it imports torch."""

import re
from ast import literal_eval
from hashlib import sha256
from pathlib import Path

from tokenizers import Tokenizer


class ConverterSource:
    def __init__(self, script: Path) -> None:
        modules = sorted(script.with_name("conversion").glob("*.py"))
        self.script = script
        self.text = "".join(path.read_text(encoding="utf-8") for path in (script, *modules))

    def knows(self, class_name: str) -> bool:
        """By its table of text models. It has another for vision towers."""
        table = self.text.partition("\nTEXT_MODEL_MAP")[2].partition("\n}")[0] or self.text
        return f'"{class_name}"' in table

    def architecture(self, class_name: str) -> str | None:
        """The file's `general.architecture`. None if the source does not show it."""
        constants = self.script.with_name("gguf-py") / "gguf" / "constants.py"
        names = constants.read_text(encoding="utf-8") if constants.is_file() else ""
        registered = rf'register\([^)]*"{re.escape(class_name)}".*?\nclass (\w+)'
        for converting in re.findall(registered, self.text, re.S):
            constant = self._constant_of(converting)
            found = re.search(rf'MODEL_ARCH\.{constant}: +"(.+?)"', names)
            if found and constant != "MMPROJ":
                return found[1]
        return None

    def splitting(self, tokenizer: Tokenizer) -> str | None:
        """It names a tokenizer by the hash of the ids that it gives to one text.

        None if it does not know this one, and empty if the source does not show the name.
        """
        if (text := re.search(r"^ +chktxt = (.*)", self.text, re.M)) is None:
            return ""
        digest = sha256(str(tokenizer.encode(literal_eval(text[1])).ids).encode()).hexdigest()
        if digest not in self.text:
            return None
        found = re.search(rf'{digest}.*\n(?: *#.*\n)* +res = "(.+?)"', self.text)
        return found[1] if found else ""

    def _constant_of(self, name: str) -> str | None:
        """The `model_arch` that one of its classes has or inherits."""
        found = re.search(rf"^class {name}\((.*)\):.*\n((?:[ \t].*\n|\n)*)", self.text, re.M)
        if found is None:
            return None
        if own := re.search(r"^    model_arch\b.*= gguf\.MODEL_ARCH\.(\w+)", found[2], re.M):
            return own[1]
        return next(filter(None, map(self._constant_of, re.findall(r"\w+", found[1]))), None)
