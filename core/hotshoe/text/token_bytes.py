"""A token's exact bytes, which its text hides when they are only part of a character."""

import re

from hotshoe.text.tokenizer import Tokenizer

# Byte-level vocabularies write a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(0x100 + place): byte for place, byte in enumerate(_UNPRINTABLE)}


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    text = tokenizer.token_text(token_id)
    if "\ufffd" in text:
        piece = tokenizer.transformers.convert_ids_to_tokens(token_id)
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        if _BYTES.keys() >= set(piece):
            return bytes(_BYTES[character] for character in piece)
    return text.encode()
