"""What a GGUF file holds."""

from collections import Counter
from pathlib import Path
from typing import Any

from gguf import GGUFReader, ReaderTensor

from xtrain_dagster.base.errors import StageError, cause_of


class GgufFile:
    """Opening one takes about a second for each 30,000 tokens of its vocabulary."""

    def __init__(self, path: Path) -> None:
        try:
            self._reader = GGUFReader(path)
        except (ValueError, IndexError, KeyError) as error:
            raise StageError(f"quantize: {path} is no whole GGUF file: {cause_of(error)}") from None
        self.tensors: dict[str, ReaderTensor] = {each.name: each for each in self._reader.tensors}

    def value(self, key: str, default: Any = None) -> Any:
        field = self._reader.get_field(key)
        return default if field is None else field.contents()

    def setting(self, key: str, default: Any = None) -> Any:
        """One of its architecture's."""
        return self.value(f"{self.value('general.architecture')}.{key}", default)

    def weights_by_type(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for tensor in self.tensors.values():
            counts[tensor.tensor_type.name] += int(tensor.n_elements)
        return dict(sorted(counts.items()))
