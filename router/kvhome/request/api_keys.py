"""An API key as the tenants file gives it: in plain, as a hash, or in a variable."""

import re
from contextlib import suppress
from hashlib import sha256

from kvhome.errors import UserError
from kvhome.plumbing.written_values import VARIABLE, split_at_commas, with_variables

HASHED = re.compile(r"sha256:([0-9a-f]{64})", re.IGNORECASE)
# A hash of another kind, or a SHA-256 that is not written as `HASHED` is.
OTHER_HASH = re.compile(
    r"(sha-?\d+|md5|bcrypt|scrypt|argon2\w*|pbkdf2\w*|hash)[:=$_-]|\$\w+\$.*\$|\$apr1\$|\{S?SHA",
    re.IGNORECASE,
)
# Printable ASCII, but for the characters that YAML and lists put between values.
KEY_CHARACTER = r"""(?![,;\[\]{}"'])[!-~]"""
PLAIN = re.compile(f"(?!#)(?:{KEY_CHARACTER})+")
# People write these in place of a key that they have revoked.
NO_KEY = re.compile(r"-+|none|nil|null|false|off|disabled|revoked|removed|deleted", re.IGNORECASE)
# These stand for a key that has yet to be filled in, or that is kept elsewhere.
PLACEHOLDER = re.compile(
    r"true|todo|tbd|redacted|(change|replace)[-_]?me|your[-_].*key.*|(sk-)?(\*+|x{3,}|.*\.\.\.)"
    r"|/(run|etc|var|mnt)/.*|[.~]/.*",
    re.IGNORECASE,
)

# In a file that cannot be parsed, a comment is found by its sign alone.
COMMENT = re.compile(r"""(?:^|(?<=[\s,\["']))(?:#|// ).*|^\s*//.*""")
WORD = re.compile(f"(?:{VARIABLE.pattern}|{KEY_CHARACTER})+")


def digest(api_key: str) -> bytes:
    return sha256(api_key.encode(errors="surrogateescape")).digest()


def digests_of(written: str, where: str) -> list[bytes]:
    """The digests of the keys in one value, which may have commas between several."""
    parts = split_at_commas(written)
    # A bcrypt hash starts with a dollar sign, and would otherwise be refused as a variable.
    for part in parts:
        _refuse_other_hash(part, where)
    keys = [key for part in parts for key in split_at_commas(with_variables(part, where))]
    return [_digest_of_written(key, where) for key in keys if not NO_KEY.fullmatch(key)]


def digests_anywhere_in(text: str) -> set[bytes]:
    """Takes each word outside a comment for a key, so that the text need not be valid YAML."""
    found: set[bytes] = set()
    uncommented = "\n".join(COMMENT.sub("", line) for line in text.splitlines())
    for word in WORD.finditer(uncommented):
        with suppress(UserError):
            found.update(digests_of(word[0], ""))
    return found


def _digest_of_written(key: str, where: str) -> bytes:
    _refuse_other_hash(key, where)
    if hashed := HASHED.fullmatch(key):
        given = bytes.fromhex(hashed[1])
        if given in (digest(""), digest("\n")):
            raise UserError(f"{where}: a hash is that of an empty key")
        return given
    if PLACEHOLDER.fullmatch(key):
        raise UserError(f"{where}: a placeholder or a file's path stands where a key should")
    if not PLAIN.fullmatch(key):
        raise UserError(
            f"{where}: a key holds a space, a quote, a bracket, a semicolon or a character outside"
            " ASCII, or starts with #. Put commas between keys, or give this one as sha256:HEX"
        )
    return digest(key)


def _refuse_other_hash(key: str, where: str) -> None:
    if OTHER_HASH.match(key) and not (HASHED.fullmatch(key) or VARIABLE.search(key)):
        raise UserError(
            f"{where}: a hash must be sha256: and 64 hex digits; bcrypt and others are not read"
        )
