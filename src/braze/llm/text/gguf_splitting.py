"""How byte-level BPE vocabularies cut text into words. A GGUF file holds only the rule's name."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left.
    whole_words: bool = False  # A word that is in the vocabulary is not built by merges.
    adds_bos: bool = False  # unless the file says


_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# For Tekken, llama.cpp tells case apart in ASCII only.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_UPPERS, _LOWERS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_O200K = (
    rf"(?:{_LEAD}{_UPPERS}*{_LOWERS}+|{_LEAD}{_UPPERS}+{_LOWERS}*)(?:{_CONTRACTION})?"
    rf"|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACE}"
)
_QWEN35 = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACE}"
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACE,
)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _gpt4(most_digits: int) -> tuple[str, ...]:
    digits = rf"\p{{N}}{{1,{most_digits}}}"
    return (rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}|{_SYMBOLS}[\r\n]*|{_SPACE}",)


_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 mellum mpt olmo trillion granite-docling": Splitting((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b exaone": Splitting((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": Splitting(_gpt4(3), True, True),
    "dbrx smaug-bpe": Splitting(_gpt4(3)),
    "qwen2 deepseek-r1-qwen megrez stablelm2": Splitting(_gpt4(1)),
    "glm4 glm5": Splitting(_gpt4(3), True),
    "qwen35": Splitting((_QWEN35,)),
    "gpt-4o": Splitting((_O200K,)),
    "deepseek-v3": Splitting(_DEEPSEEK_V3),
    "tekken pixtral": Splitting(
        (rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACE}",), True, True
    ),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
}
SPLITTINGS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
