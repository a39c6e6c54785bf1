"""Addresses on Ethereum and Algorand. Their checksums catch a slip that would lose money."""

import base64
import hashlib
import re


def keccak(content: bytes) -> bytes:
    """Ethereum's hash, which pads differently from hashlib's SHA-3."""
    from Crypto.Hash import keccak

    return keccak.new(data=content, digest_bits=256).digest()


def check_ethereum_address(address: str) -> None:
    """Raises ValueError. By EIP-55, an address in mixed case carries a checksum."""
    if not re.fullmatch("0x[0-9a-fA-F]{40}", address) or not int(address, 16):
        raise ValueError("it must be 0x and 40 hexadecimal digits, not all zero")
    digits = address[2:]
    if digits not in (digits.lower(), digits.upper()):
        marks = keccak(digits.lower().encode()).hex()
        cased = (d.upper() if m >= "8" else d.lower() for d, m in zip(digits, marks, strict=False))
        if "".join(cased) != digits:
            raise ValueError("the address fails its checksum. Copy it again")


def check_algorand_address(address: str) -> None:
    """Raises ValueError."""
    if not re.fullmatch("[A-Z2-7]{58}", address):
        raise ValueError("it must be 58 capital letters and digits")
    content = base64.b32decode(f"{address}======")
    if hashlib.new("sha512_256", content[:32]).digest()[-4:] != content[32:]:
        raise ValueError("the address fails its checksum. Copy it again")
