"""The OpenSSF model signature of the served weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from model_signing import hashing, manifest, signing

from xtrain_dagster.stages.bundle.ollama.modelfile import MODELFILE
from xtrain_dagster.stages.receipt.contents import ADDED_BY_THE_HUB, RECEIPT_FILES

# With these left out, one signature holds for a release's `model/` and for a published copy.
BESIDE_THE_WEIGHTS = ("adapter", MODELFILE, *RECEIPT_FILES, *ADDED_BY_THE_HUB)


@dataclass(frozen=True)
class _Digest:
    """What a manifest's item reads of its digest. The library's own class is private."""

    digest_hex: str
    algorithm = "sha256"

    @property
    def digest_value(self) -> bytes:
        return bytes.fromhex(self.digest_hex)


class _KnownHashes(hashing.Config):
    """The store has hashed the weights already, and they can be hundreds of gigabytes."""

    def __init__(self, files: Mapping[str, str]) -> None:
        super().__init__()
        self.files = files

    def hash(self, model_path: Any, **_: Any) -> manifest.Manifest:
        serialization = manifest.SerializationType.from_args(
            {
                "method": "files",
                "hash_type": "sha256",
                "allow_symlinks": False,
                "ignore_paths": BESIDE_THE_WEIGHTS,
            }
        )
        items = [
            serialization.new_item(name, _Digest(sha256))
            for name, sha256 in self.files.items()
            if not any(map(PurePosixPath(name).is_relative_to, BESIDE_THE_WEIGHTS))
        ]
        return manifest.Manifest(str(model_path), items, serialization)


def sign_model(files: Mapping[str, str], private_key: Path, signature: Path) -> None:
    """`files` gives the SHA-256 of each file of the model's folder."""
    # Without a signer of its own, the library would go online to Sigstore.
    config = signing.Config().use_elliptic_key_signer(private_key=private_key)
    config.set_hashing_config(_KnownHashes(files)).sign("model", signature)
