"""The toys' tokenizer: every byte, so that any text encodes, and syllables to speak in."""

import json

_SPECIALS = ("<pad>", "<s>", "</s>", "<turn>")
PAD_ID, BOS_ID, EOS_ID = 0, 1, 2

_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<turn>{{ message['role'] }}\n{{ message['content'] }}</s>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def _byte_symbols() -> list[str]:
    """The character that stands for each byte in a byte-level BPE vocabulary."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


_BYTES = _byte_symbols()
_PAIRS = [(consonant, vowel) for consonant in "bcdfghjklmnpqrstvwxyz" for vowel in "aeiouy"]
_MERGES = _PAIRS + [(_BYTES[ord(" ")], "".join(pair)) for pair in _PAIRS]
_TOKENS = [*_SPECIALS, *_BYTES, *("".join(merge) for merge in _MERGES)]

VOCAB_SIZE = len(_TOKENS)
UNPRINTABLE_IDS = (
    *range(len(_SPECIALS)),
    *(len(_SPECIALS) + byte for byte in range(256) if not 32 <= byte < 127),
)


def tokenizer_files(
    more_specials: tuple[str, ...] = (), chat_template: str = _CHAT_TEMPLATE
) -> dict[str, str]:
    """The text of each file that `transformers` loads the tokenizer from, by name.

    `more_specials` get the ids from `VOCAB_SIZE` on.
    """
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "special": True, **flags}
            for index, token in (*enumerate(_SPECIALS), *enumerate(more_specials, VOCAB_SIZE))
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(_TOKENS)},
            "merges": _MERGES,
        },
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": _SPECIALS[PAD_ID],
        "bos_token": _SPECIALS[BOS_ID],
        "eos_token": _SPECIALS[EOS_ID],
        "clean_up_tokenization_spaces": False,
        "chat_template": chat_template,
    }
    return {
        "tokenizer.json": json.dumps(tokenizer),
        "tokenizer_config.json": json.dumps(config, indent=2),
    }
