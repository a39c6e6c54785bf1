"""The signing key, and the public keys that this machine trusts."""

import base64
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from filelock import FileLock

from xtrain_dagster.base.charsets import decode
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.home import Home
from xtrain_dagster.releases.envelope import Signature
from xtrain_dagster.stages.receipt.key_files import (
    MAKE_ONE,
    PRIVATE_KEY,
    PUBLIC_KEY,
    VARIABLE,
    keys_folder,
    require_key,
)

ALGORITHM = ec.ECDSA(hashes.SHA256())
PEM = serialization.Encoding.PEM
MAX_KEY_BYTES = 1 << 16


@dataclass(frozen=True)
class PublicKey:
    key: ec.EllipticCurvePublicKey

    @property
    def pem(self) -> bytes:
        return self.key.public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)

    @property
    def id(self) -> str:
        """The name that an OpenSSF model signature gives it too."""
        return hashlib.sha256(self.pem).hexdigest()

    def signed(self, message: bytes, signature: Signature) -> bool:
        try:
            raw = base64.b64decode(signature.sig, validate=True)
            self.key.verify(raw, message, ALGORITHM)
        except (InvalidSignature, ValueError):
            return False
        # Base64's last character has spare bits, so several texts decode to one signature.
        return base64.b64encode(raw).decode() == signature.sig


@dataclass(frozen=True)
class SigningKey:
    path: Path
    key: ec.EllipticCurvePrivateKey

    @property
    def public(self) -> PublicKey:
        return PublicKey(self.key.public_key())

    def sign(self, message: bytes) -> Signature:
        signature = base64.b64encode(self.key.sign(message, ALGORITHM)).decode()
        return Signature(keyid=self.public.id, sig=signature)


def signing_key(home: Home) -> SigningKey:
    """Made on a home's first use, and never again unasked."""
    with _lock(home):
        if not (path := require_key(home)).exists():
            _make_key(path)
        return _trust(_read_private_key(path), home)


def new_signing_key(home: Home) -> SigningKey:
    """In the place of one that is lost or damaged."""
    if os.environ.get(VARIABLE):
        raise UsageError(f"{VARIABLE} names the key to sign with. Unset it, or name another.")
    with _lock(home):
        path = keys_folder(home) / PRIVATE_KEY
        if path.exists():
            try:
                _read_private_key(path)
            except UsageError:
                path.rename(path.with_name(f"damaged-{hash_file(path)[:16]}.key"))
            else:
                raise UsageError(f"{path} is a sound key. To replace it, move it away first.")
        _make_key(path)
        return _trust(_read_private_key(path), home)


def trusted_keys(home: Home) -> list[PublicKey]:
    return [read_public_key(path) for path in sorted(keys_folder(home).glob("*.pub"))]


def read_public_key(path: Path) -> PublicKey:
    try:
        with path.open("rb") as file:
            text = decode(file.read(MAX_KEY_BYTES))
        lines = "\n".join(filter(None, map(str.strip, text.splitlines())))
        key = serialization.load_pem_public_key(lines.encode())
    except OSError as error:
        raise UsageError(f"Cannot read the key {path}: {error.strerror}.") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise UsageError(
            f"{path} is not a P-256 public key in PEM form. Ask the publisher for their "
            f"XTRAIN_HOME/keys/{PUBLIC_KEY}."
        )
    return PublicKey(key)


def _lock(home: Home) -> FileLock:
    keys_folder(home).mkdir(parents=True, exist_ok=True)
    return FileLock(keys_folder(home) / ".lock")


def _trust(key: SigningKey, home: Home) -> SigningKey:
    """The public half of a key that it replaces stays trusted."""
    public = keys_folder(home) / PUBLIC_KEY
    former = public.read_bytes() if public.exists() else None
    if former != key.public.pem:
        if former:
            name = f"former-{hashlib.sha256(former).hexdigest()[:16]}.pub"
            write_atomically(public.with_name(name), former)
        write_atomically(public, key.public.pem)
    return key


def _read_private_key(path: Path) -> SigningKey:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except OSError as error:
        raise UsageError(f"Cannot read the signing key {path}: {error.strerror}.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey) or not isinstance(key.curve, ec.SECP256R1):
        raise UsageError(f"{path} is not a P-256 private key. Restore it, or {MAKE_ONE}")
    return SigningKey(path, key)


def _make_key(path: Path) -> None:
    key, scratch = ec.generate_private_key(ec.SECP256R1()), path.with_suffix(".tmp")
    scratch.unlink(missing_ok=True)
    with os.fdopen(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        form = serialization.PrivateFormat.PKCS8
        file.write(key.private_bytes(PEM, form, serialization.NoEncryption()))
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)
