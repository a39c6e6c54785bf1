"""What a GGUF file holds."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, ReaderTensor

from xtrain_dagster.base.errors import StageError, cause_of


class _Reader(GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """The library slices a memmap twice for each token, which makes it several times slower."""
        kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        return np.frombuffer(self.data, kind, int(count), int(offset))


class GgufFile:
    def __init__(self, path: Path) -> None:
        try:
            self._reader = _Reader(path)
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
