"""Tokenises a rendered chat in which the masked control tokens must become ordinary text."""

from typing import Any

import tokenizers

from engine.text.chat.control_tokens import ControlTokens, StandIns


class MaskedTextEncoder:
    """Encodes with a twin of the model's tokenizer, which knows the control tokens only under secret aliases.

    The template's own control tokens are replaced by their aliases, and the typed ones are spelled out. So the text is
    tokenised in one piece, as if the typed tokens were not in the vocabulary. The twin shares the original's model, and
    is never changed, so threads can share it.
    """

    def __init__(self, pretrained: Any, control_tokens: ControlTokens) -> None:
        self._pretrained = pretrained
        self._control_tokens = control_tokens
        self._aliases = StandIns(control_tokens.masks.by_token)
        self._original_ids: dict[int, int] = {}
        self._ids_to_spell = control_tokens.by_id.keys() - {pretrained.unk_token_id}
        backend = getattr(pretrained, "backend_tokenizer", None)
        self._twin = None if backend is None else self._make_twin(backend)

    def encode(self, masked_text: str) -> tuple[int, ...]:
        """The token ids of a text with masks."""
        if self._twin is None:
            return self._encode_in_pieces(masked_text)
        aliased_text = self._aliases.replace(self._control_tokens.pattern, masked_text)
        text = self._control_tokens.masks.restore(aliased_text)
        token_ids: list[int] = []
        for token_id in self._twin.encode(text, add_special_tokens=False).ids:
            if token_id in self._original_ids:
                token_ids.append(self._original_ids[token_id])
            elif token_id in self._ids_to_spell:  # The trained vocabulary has the control token too.
                for character in self._control_tokens.by_id[token_id].content:
                    token_ids.extend(token.id for token in self._twin.model.tokenize(character))
            else:
                token_ids.append(token_id)
        return tuple(token_ids)

    def _make_twin(self, backend: Any) -> Any:
        twin: Any = tokenizers.Tokenizer(backend.model)
        twin.normalizer = backend.normalizer
        twin.pre_tokenizer = backend.pre_tokenizer
        added_tokens = backend.get_added_tokens_decoder()
        for token_id in added_tokens.keys() & self._control_tokens.by_id.keys():
            token = added_tokens[token_id]
            alias = self._aliases.by_token[token.content]
            added_tokens[token_id] = tokenizers.AddedToken(
                alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
        twin.add_tokens(list(added_tokens.values()))
        self._original_ids = {twin.token_to_id(token.content): token_id for token_id, token in added_tokens.items()}
        return twin

    def _encode_in_pieces(self, masked_text: str) -> tuple[int, ...]:
        """A tokenizer in Python has no twin, so it gets the text in pieces that end inside each typed token."""
        masks = self._control_tokens.masks
        first_piece, *rest = masks.pattern.split(masked_text)
        pieces = [first_piece]
        for mask, following_text in zip(rest[::2], rest[1::2], strict=True):
            token = masks.restore(mask)
            pieces[-1] += token[0]
            pieces.append(token[1:] + following_text)
        token_ids: list[int] = []
        for piece in pieces:
            token_ids.extend(self._pretrained.encode(piece, add_special_tokens=False, verbose=False))
        return tuple(token_ids)
