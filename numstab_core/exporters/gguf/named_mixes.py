"""The formats that llama-quantize gives each tensor under a name such as Q4_K_M, where it has an imatrix."""

import re
from dataclasses import dataclass

from numstab_core.numerics.scaled.targets import GGML_FORMATS

MIX_NAMES = (
    *("Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K_S", "Q4_K_M", "Q4_1"),
    *("Q5_0", "Q5_K_S", "Q5_K_M", "Q5_1", "Q6_K", "Q8_0"),
)
_OTHER_NAMES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


@dataclass(frozen=True)
class ModelShape:
    """What llama-quantize's choices, and the time of a token, depend on."""

    blocks: int
    queries_per_key: int
    experts: int
    experts_used: int  # for each token

    @property
    def share_of_experts_used(self) -> float:
        return self.experts_used / max(self.experts, 1)


def mix_name(word: str) -> str | None:
    """llama-quantize's name for a mix, in any case. None if the word is no such name."""
    name = word.strip().upper()
    name = _OTHER_NAMES.get(name, name)
    return name if name in MIX_NAMES else None


def main_format(mix: str) -> str:
    return mix if mix in GGML_FORMATS else mix[: -len("_M")]


def head_format(main: str) -> str:
    """The head is the most sensitive layer, so it gets at least 6 bits."""
    return "Q8_0" if main == "Q8_0" else "Q6_K"


def format_in_mix(mix: str, tensor: str, shape: ModelShape) -> str:
    """The format of any quantised tensor but the head, before it is fitted to the tensor's rows."""
    in_block = re.fullmatch(r"blk\.(\d+)\.(\w+)\.weight", tensor)
    if not in_block:
        return main_format(mix)
    block, part = int(in_block[1]), in_block[2]
    if shape.experts == 8 and part in ("attn_k", "attn_v", "attn_qkv"):  # Mixtral's are too small to matter
        return "Q8_0"
    if part in ("attn_v", "attn_qkv"):
        wider = _for_values(block, shape)
    elif part.startswith("ffn_down"):
        wider = _for_down(block, shape)
    elif part == "attn_output" and shape.experts == 8:
        wider = dict.fromkeys(("Q3_K_S", "Q3_K_M", "IQ4_XS", "IQ4_NL", "Q4_K_S", "Q4_K_M"), "Q5_K")
    else:
        wider = {"Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"} if part == "attn_output" else {}
    return wider.get(mix, main_format(mix))


def _for_values(block: int, shape: ModelShape) -> dict[str, str]:
    wider = {"Q3_K_M": "Q5_K" if block < 2 else "Q4_K", "Q3_K_L": "Q5_K"} | _where_favoured(block, shape.blocks)
    if block < 4:
        wider["Q4_K_S"] = "Q5_K"
    if shape.queries_per_key >= 4:
        wider |= {"IQ4_XS": "Q5_K", "IQ4_NL": "Q5_K"}
    return wider


def _for_down(block: int, shape: ModelShape) -> dict[str, str]:
    wider = {"Q3_K_M": "Q5_K" if block < shape.blocks // 16 else "Q4_K", "Q3_K_L": "Q5_K"}
    if block < shape.blocks // 8:
        wider |= {"Q4_K_S": "Q5_K", "Q4_0": "Q4_1", "Q5_0": "Q5_1"}
    return wider | _where_favoured(block, shape.blocks)


def _where_favoured(block: int, blocks: int) -> dict[str, str]:
    """The first and the last eighth of the blocks get more bits, and so does every third between."""
    is_favoured = block < blocks // 8 or block >= 7 * blocks // 8 or (block - blocks // 8) % 3 == 2
    return {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"} if is_favoured else {}
