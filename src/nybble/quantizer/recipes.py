"""llama.cpp's named mixes: which type each tensor of a model gets."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nybble.errors import InputError
from nybble.formats import BY_NAME, WEIGHTS
from nybble.gguf import TensorInfo


@dataclass(frozen=True)
class Place:
    """What a rule may look at: a tensor is the `index`th of `count` in its role, in a model with these traits."""

    index: int
    count: int
    grouped: bool  # four or more query heads to a KV head, which makes V small
    experts: int
    importance: bool

    @property
    def early(self) -> bool:
        return self.index < self.count // 8

    @property
    def late(self) -> bool:
        return self.index >= 7 * self.count // 8

    @property
    def favoured(self) -> bool:
        """The first and last eighths, and every third one between."""
        return self.early or self.late or (self.index - self.count // 8) % 3 == 2


Rule = str | Callable[[Place], str | bool]  # a type's name; False keeps the recipe's base type


@dataclass(frozen=True)
class Recipe:
    file_type: int  # the value of general.file_type, which is not a tensor type id
    base: str
    rules: Mapping[str, Rule] = field(default_factory=dict)  # by role
    output: str = "Q6_K"
    eight_experts: Mapping[str, Rule] = field(default_factory=lambda: {"attn_k": "Q8_0", "attn_v": "Q8_0"})

    def choose(self, role: str, place: Place) -> str:
        rule = {**self.rules, **(self.eight_experts if place.experts == 8 else {})}.get(role, self.base)
        choice = rule if isinstance(rule, str) else rule(place)
        return choice if isinstance(choice, str) else self.base


def _mix(file_type: int, base: str, output: str = "Q6_K", **rules: Rule) -> Recipe:
    return Recipe(file_type, base, rules, output)


def _small_mix(file_type: int, base: str, output: str = "Q6_K", **rules: Rule) -> Recipe:
    """Up to Q4_K_M, Mixtral-like models also get a better attention output."""
    recipe = _mix(file_type, base, output, **rules)
    return replace(recipe, eight_experts={**recipe.eight_experts, "attn_output": "Q5_K"})


def _tiny_mix(file_type: int, base: str, better: str, attn_output: str) -> Recipe:
    rules: dict[str, Rule] = {
        "token_embd": better,
        "attn_v": lambda p: "Q4_K" if p.grouped or p.experts >= 4 else better,
        "attn_output": attn_output,
        "ffn_down": lambda p: p.early and better,
    }
    return Recipe(file_type, base, rules, "Q5_K", {"attn_k": "Q4_K", "attn_output": "Q5_K"})


def _if_grouped(name: str) -> Rule:
    return lambda p: p.grouped and name


def _q6_k_if_favoured(p: Place) -> str | bool:
    return p.favoured and "Q6_K"


def _iq3_xxs_in_the_middle(p: Place) -> str | bool:
    return not (p.early or p.late) and "IQ3_XXS"


def _iq4_mix(file_type: int, base: str) -> Recipe:
    return _small_mix(
        file_type, base, attn_v=_if_grouped("Q5_K"), ffn_down=lambda p: p.early and not p.importance and "Q5_K"
    )


_IQ3_M = _small_mix(27, "IQ3_S", attn_v="Q4_K", attn_output="Q4_K", ffn_down=lambda p: p.early and "Q4_K")

RECIPES = {
    "F32": Recipe(0, "F32", output="F32", eight_experts={}),
    "F16": Recipe(1, "F16", output="F16", eight_experts={}),
    "BF16": Recipe(32, "BF16", output="BF16", eight_experts={}),
    "Q8_0": _mix(7, "Q8_0", output="Q8_0"),
    "Q6_K": _mix(18, "Q6_K"),
    "Q5_K_M": _mix(17, "Q5_K", attn_v=_q6_k_if_favoured, ffn_down=_q6_k_if_favoured),
    "Q5_K_S": _mix(16, "Q5_K"),
    "Q5_1": _mix(9, "Q5_1"),
    "Q5_0": _mix(8, "Q5_0", ffn_down=lambda p: p.early and p.importance and "Q5_1"),
    "Q4_K_M": _small_mix(15, "Q4_K", attn_v=_q6_k_if_favoured, ffn_down=_q6_k_if_favoured),
    "Q4_K_S": _small_mix(14, "Q4_K", attn_v=lambda p: p.index < 4 and "Q5_K", ffn_down=lambda p: p.early and "Q5_K"),
    "Q4_1": _mix(3, "Q4_1"),
    "Q4_0": _mix(2, "Q4_0", ffn_down=lambda p: p.early and p.importance and "Q4_1"),
    "IQ4_NL": _iq4_mix(25, "IQ4_NL"),
    "IQ4_XS": _iq4_mix(30, "IQ4_XS"),
    "MXFP4_MOE": Recipe(38, "MXFP4", output="Q8_0", eight_experts={}),
    "NVFP4": _mix(39, "NVFP4"),
    "Q3_K_L": _mix(13, "Q3_K", attn_v="Q5_K", attn_output=lambda p: p.experts != 8 and "Q5_K", ffn_down="Q5_K"),
    "Q3_K_M": _small_mix(
        12,
        "Q3_K",
        attn_v=lambda p: "Q5_K" if p.index < 2 else "Q4_K",
        attn_output="Q4_K",
        ffn_down=lambda p: "Q5_K" if p.index < p.count // 16 else "Q4_K",
    ),
    "Q3_K_S": _small_mix(11, "Q3_K"),
    "IQ3_M": replace(_IQ3_M, eight_experts={**_IQ3_M.eight_experts, "ffn_down": lambda p: p.favoured and "Q4_K"}),
    "IQ3_S": _small_mix(26, "IQ3_S", attn_v=_if_grouped("Q4_K")),
    "IQ3_XS": _small_mix(
        22,
        "IQ3_S",
        attn_q="IQ3_XXS",
        attn_k="IQ3_XXS",
        attn_v=_if_grouped("Q4_K"),
        ffn_gate=_iq3_xxs_in_the_middle,
        ffn_up=_iq3_xxs_in_the_middle,
    ),
    "IQ3_XXS": _small_mix(
        23,
        "IQ3_XXS",
        output="Q5_K",
        token_embd="IQ3_S",
        attn_q="IQ2_S",
        attn_k="IQ2_S",
        attn_v=_if_grouped("Q4_K"),
        attn_output="IQ3_S",
    ),
    "Q2_K": _small_mix(
        10, "Q2_K", attn_v=lambda p: "Q4_K" if p.grouped else "Q3_K", attn_output="Q3_K", ffn_down="Q3_K"
    ),
    "Q2_K_S": _mix(21, "Q2_K", attn_v=_if_grouped("Q4_K"), ffn_down=lambda p: p.early and "Q4_K"),
    "IQ2_M": _tiny_mix(29, "IQ2_S", better="IQ3_S", attn_output="IQ3_S"),
    "IQ2_S": _tiny_mix(28, "IQ2_XS", better="IQ3_S", attn_output="IQ3_S"),
    "IQ2_XS": _tiny_mix(20, "IQ2_XS", better="Q2_K", attn_output="IQ2_XS"),
    "IQ2_XXS": _tiny_mix(19, "IQ2_XXS", better="Q2_K", attn_output="IQ2_XXS"),
    "IQ1_M": _tiny_mix(31, "IQ1_M", better="Q2_K", attn_output="IQ2_XXS"),
    "IQ1_S": _tiny_mix(24, "IQ1_S", better="Q2_K", attn_output="IQ2_XXS"),
    "Q2_0": _mix(41, "Q2_0", token_embd="Q4_K"),
    "TQ2_0": _mix(37, "TQ2_0", token_embd="Q4_K"),
    "TQ1_0": _mix(36, "TQ1_0", token_embd="Q4_K"),
    "Q1_0": _mix(40, "Q1_0"),
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

# Matrices that are small and sensitive, or are not multiplied by.
_LEFT_ALONE = re.compile(
    r"_norm\.weight|ffn_gate_inp\.|tid2eid|altup|laurel|per_layer_model_proj|position_embd|token_types|attn_rel_b"
    r"|ssm_conv1d|shortconv\.conv\.|indexer\.[kq]_proj|time_mix_(first|[wvag][012]|decay_w[12]|lerp_fused)\."
    r"|sam\.(pos_embd|neck|net_)|\.rel_pos|\.patch_(embd|merger)|rvq\.codebook|code_embd"
)
_ROLES = {
    "output": re.compile(r"^output\.weight"),
    "token_embd": re.compile(r"^(per_layer_)?token_embd\.weight"),
    "attn_v": re.compile(r"attn_(v|qkv|kv_b)\.weight"),
    **{role: re.compile(rf"{role}\.weight") for role in ("attn_q", "attn_k", "attn_output")},
    **{role: re.compile(role) for role in ("ffn_up", "ffn_gate", "ffn_down")},
}
_NEED_IMPORTANCE = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"}
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def find_recipe(name: str) -> Recipe:
    if recipe := RECIPES.get(_ALIASES.get(name.upper(), name.upper())):
        return recipe
    raise InputError(f"there is no recipe {name!r}; choose from {', '.join(RECIPES)}")


def plan(recipe: Recipe, metadata: Mapping[str, Any], tensors: Iterable[TensorInfo]) -> list[TensorInfo]:
    """The records of the quantised file, in order of layer and then name."""
    return [fitted(tensor) for tensor in wishes(recipe, metadata, tensors)]


def wishes(
    recipe: Recipe,
    metadata: Mapping[str, Any],
    tensors: Iterable[TensorInfo],
    *,
    importance: bool = False,
    overrides: Sequence[tuple[re.Pattern[str], str]] = (),
) -> list[TensorInfo]:
    """As `plan`, but with no regard to whether rows are whole blocks. The first override to match a name wins."""
    tensors = sorted(tensors, key=lambda tensor: (layer_of(tensor.name), tensor.name))
    tied = all(tensor.name != "output.weight" for tensor in tensors)
    values = {tensor.name: None for tensor in tensors if _role(tensor.name) == "attn_v"}
    value_index = {name: index for index, name in enumerate(values)}
    layers, heads = _setting(metadata, "block_count"), _setting(metadata, "attention.head_count")
    kv_heads = _setting(metadata, "attention.head_count_kv", default=heads)
    model = Place(0, layers, 0 < 4 * kv_heads <= heads, _setting(metadata, "expert_count"), importance)

    def by_recipe(tensor: TensorInfo) -> str:
        role = _role(tensor.name)
        if role == "output" or (role == "token_embd" and tied):
            return "Q8_0" if tensor.shape[-1] % BY_NAME[recipe.base].block_size else recipe.output
        if recipe is RECIPES["MXFP4_MOE"]:
            return "MXFP4" if len(tensor.shape) > 2 and tensor.shape[-3] > 1 else "Q8_0"
        if role != "attn_v":
            return recipe.choose(role, replace(model, index=layer_of(tensor.name)))
        choice = recipe.choose(role, replace(model, index=value_index[tensor.name], count=len(values)))
        is_70b = layers == 80 and kv_heads < heads and not recipe.base.startswith(("IQ1", "IQ2"))
        return "Q5_K" if is_70b and choice in ("Q3_K", "Q4_K") else choice

    def record(tensor: TensorInfo) -> TensorInfo:
        if not is_quantisable(tensor):
            return tensor
        choice = next((name for pattern, name in overrides if pattern.search(tensor.name)), None) or by_recipe(tensor)
        return TensorInfo.of(tensor.name, choice, tensor.shape)

    return [record(tensor) for tensor in tensors]


def fitted(tensor: TensorInfo) -> TensorInfo:
    """Blocks cannot cross rows, so a row that does not divide gets a type with blocks of 32, or else F16."""
    name, columns = tensor.format.name, tensor.shape[-1]
    if columns % tensor.format.block_size:
        name = "F16" if columns % 32 else _FALLBACKS.get(name, "IQ4_NL" if name.startswith("IQ") else "Q4_0")
    return TensorInfo.of(tensor.name, name, tensor.shape)


def is_quantisable(tensor: TensorInfo) -> bool:
    is_matrix = any(size > 1 for size in tensor.shape[:-1]) and tensor.format in WEIGHTS
    return is_matrix and tensor.name.endswith("weight") and not _LEFT_ALONE.search(tensor.name)


def needs_importance(recipe: Recipe, tensor: TensorInfo) -> bool:
    """Whether a planned tensor would come out useless without an importance matrix."""
    name = tensor.format.name
    too_coarse = name in _NEED_IMPORTANCE or (name == "Q2_K" and recipe is RECIPES["Q2_K_S"])
    return too_coarse and _role(tensor.name) not in ("output", "token_embd")


def layer_of(name: str) -> int:
    """-1 for a tensor outside the layers."""
    match = re.match(r"blk\.(\d+)\.", name)
    return int(match[1]) if match else -1


def _role(name: str) -> str:
    return next((role for role, pattern in _ROLES.items() if pattern.search(name)), "other")


def _setting(metadata: Mapping[str, Any], key: str, default: int = 0) -> int:
    """Where a setting differs by layer, the first layer's."""
    value = metadata.get(f"{metadata.get('general.architecture')}.{key}")
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, int) else default
