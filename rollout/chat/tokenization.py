"""Encodes and decodes text. A `MARK` from `escaping.py` hides a token, and is not encoded."""

import secrets
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]

MARK = str(10**29 + secrets.randbelow(10**29))
"""No text has it by chance, and digits come through JSON, `repr` and any change of case."""

Placed = tuple[int, tuple[int, int]]

# A byte-level vocabulary writes each printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = dict(enumerate((byte for byte in range(256) if byte not in _PRINTABLE), 0x100))
_ALPHABET = frozenset(map(chr, [*_PRINTABLE, *_MOVED]))


class TokenBytes(NamedTuple):
    """The bytes of a byte-level vocabulary, which its tokenizer works out anew for every token.

    Decoding with the tokenizer would cost the whole pipeline a sixth of its speed.
    """

    data: NDArray[np.uint8]
    """Of all tokens, end to end."""
    lengths: Ids
    ends: Ids

    @classmethod
    def of(cls, backend: Any) -> "TokenBytes":
        # One more, which is empty: a model's embedding may have rows past the vocabulary's end.
        ids = range(max(backend.get_vocab().values()) + 2)
        tokens = [_bytes_of(backend.id_to_token(id) or "") for id in ids]
        lengths = np.array([len(each) for each in tokens], np.int32)
        data = np.frombuffer(b"".join(tokens), np.uint8)
        return cls(data, lengths, lengths.cumsum(dtype=np.int32))

    def text(self, ids: Ids) -> str:
        lengths, ends = self.lengths.take(ids, mode="clip"), self.ends.take(ids, mode="clip")
        # For each byte of the text, how much further on it lies in `data`.
        shifts = (ends - lengths.cumsum()).repeat(lengths)
        return self.data.take(np.arange(len(shifts)) + shifts).tobytes().decode(errors="replace")


class Codec:
    """Encodes and decodes as the tokenizer does, and calls its Rust backend directly if it can."""

    def __init__(self, tokenizer: Any) -> None:
        from transformers import PreTrainedTokenizerFast

        self._tokenizer = tokenizer
        is_stock = all(
            getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name, False)
            for name in ("encode", "_encode_plus", "decode", "_decode")
        )
        self._backend = tokenizer.backend_tokenizer if is_stock else None
        """None if the tokenizer's class does more than to call it."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if MARK in text:
            return self._encode_escaped(text, add_special_tokens)
        backend = self._backend
        # A file, or a call by user code, may have left these set. transformers resets them.
        if not backend or backend.truncation or backend.padding or backend.encode_special_tokens:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))
        # It does not track where in the text each token came from.
        [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def with_offsets(self, text: str, add_special_tokens: bool) -> list[Placed]:
        """Each token, with where it begins and ends in the text."""
        if MARK not in text:
            options = {"add_special_tokens": add_special_tokens, "return_offsets_mapping": True}
            encoded = self._tokenizer(text, **options)
            return list(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True))
        unmarking, placed = self._unmarking, list[Placed]()
        encoding = unmarking.encode(text, add_special_tokens=add_special_tokens)
        for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            spelt, added = text[start:end], self._added.get(id)
            if added and MARK in spelt and added in unmarking.normalizer.normalize_str(spelt):
                # The vocabulary proper has the control token too, so it is spelt in two pieces.
                pieces = (token for each in (added[:1], added[1:]) for token in self._pieces(each))
                placed += [(piece, (start, end)) for piece in pieces]
            else:
                placed.append((id, (start, end)))
        return placed

    def _encode_escaped(self, text: str, add_special_tokens: bool) -> list[int]:
        if hasattr(self._tokenizer, "backend_tokenizer"):
            return [id for id, _ in self.with_offsets(text, add_special_tokens)]
        # A tokenizer that is written in Python cannot be taught to drop the marks.
        first, *others = text.split(MARK)
        later = (id for each in others for id in self.encode(each, False))
        return [*self.encode(first, add_special_tokens), *later]

    def _pieces(self, text: str) -> list[int]:
        return [token.id for token in self._unmarking.model.tokenize(text)]

    @cached_property
    def _added(self) -> dict[int, str]:
        return {id: each.content for id, each in self._tokenizer.added_tokens_decoder.items()}

    @cached_property
    def _unmarking(self) -> Any:
        """The tokenizer, but it drops the marks once it has looked for added tokens."""
        from tokenizers import AddedToken, Tokenizer, normalizers

        backend = self._tokenizer.backend_tokenizer
        twin = Tokenizer(backend.model)
        twin.pre_tokenizer, twin.post_processor = backend.pre_tokenizer, backend.post_processor
        twin.add_tokens(
            [
                AddedToken(
                    each.content,
                    single_word=each.single_word,
                    lstrip=each.lstrip,
                    rstrip=each.rstrip,
                    normalized=False,
                )
                for _, each in sorted(backend.get_added_tokens_decoder().items())
            ]
        )
        own = [] if backend.normalizer is None else [backend.normalizer]
        twin.normalizer = normalizers.Sequence([normalizers.Replace(MARK, ""), *own])
        return twin

    def decode(self, ids: Ids) -> str:
        if self._token_bytes:
            return self._token_bytes.text(ids)
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    @cached_property
    def _token_bytes(self) -> TokenBytes | None:
        from tokenizers.decoders import ByteLevel

        is_byte_level = self._backend and isinstance(self._backend.decoder, ByteLevel)
        return TokenBytes.of(self._backend) if is_byte_level else None


def _bytes_of(token: str) -> bytes:
    """An added token may be written as plain text."""
    is_encoded = _ALPHABET.issuperset(token)
    return token.translate(_MOVED).encode("latin-1") if is_encoded else token.encode()
