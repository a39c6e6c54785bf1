"""Where the keys are. Every run looks, so this loads no cryptography."""

import os
import re
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home

PUBLIC_KEY = "signing.pub"
PRIVATE_KEY = "signing.key"
VARIABLE = "XTRAIN_SIGNING_KEY"
MAKE_ONE = "make one with: openssl ecparam -name prime256v1 -genkey -noout -out signing.key"


def keys_folder(home: Home) -> Path:
    return home.root / "keys"


def own_key() -> Path | None:
    """The operator's own private key, if they name one."""
    if not (name := os.environ.get(VARIABLE)):
        return None
    try:
        path = Path(name).expanduser()
        content = path.read_bytes()
    except OSError as error:  # The value is not shown: it may be the key itself.
        raise UsageError(f"{VARIABLE} must be the path of a key file: {error.strerror}.") from None
    if not _is_private_key(content):
        raise UsageError(
            f"{VARIABLE}: {path} is not a P-256 private key without a password. "
            f"Unset the variable, or {MAKE_ONE}"
        )
    return path


def require_key(home: Home) -> Path:
    """The private key's file. It may be absent only in a home that has signed nothing."""
    if own := own_key():
        return own
    path = keys_folder(home) / PRIVATE_KEY
    # Asked first, because another run may be making the first key now.
    has_signed = any(path.parent.glob("*.pub")) or any(home.releases.glob("*/[0-9]*/"))
    try:
        problem = None if _is_private_key(path.read_bytes()) else "is damaged"
    except FileNotFoundError:
        problem = "is gone" if has_signed else None
    except OSError as error:
        raise UsageError(f"Cannot read the signing key {path}: {error.strerror}.") from None
    if problem:
        raise UsageError(
            f"The signing key, {path}, {problem}. Restore it from a backup, or set {VARIABLE} if "
            "you sign with a key of your own. If it is lost for good: xtrain new-key"
        )
    return path


def _is_private_key(content: bytes) -> bool:
    whole = rb"-----BEGIN (EC )?PRIVATE KEY-----[^-]+-----END (EC )?PRIVATE KEY-----"
    return bool(re.search(whole, content)) and b"ENCRYPTED" not in content
