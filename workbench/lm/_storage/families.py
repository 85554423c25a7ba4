"""Translating between a `Config` and the config.json of each family of models, as transformers reads it."""

import dataclasses
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from workbench._checks import flag, integer
from workbench.lm.config import FULL, SIZES, SLIDING, Config

Settings = dict[str, Any]  # the contents of a JSON file
MAX_LAYERS = 10_000


class Family(NamedTuple):
    architecture: str
    options: tuple[str, ...] = ()  # the features that its config.json chooses
    always: tuple[str, ...] = ()  # those that all its models have
    defaults: Mapping[str, Any] = {}  # what transformers assumes where that is not `Config`'s default


_FEATURES = "attention_bias", "qkv_bias", "mlp_bias", "qk_norm", "sliding_window", "layer_types"
_WINDOWS = "sliding_window", "layer_types"
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", ("attention_bias", "mlp_bias")),
    "mistral": Family("MistralForCausalLM", ("sliding_window",), defaults=_MISTRAL),
    "qwen2": Family("Qwen2ForCausalLM", _WINDOWS, ("qkv_bias",), _QWEN),
    "qwen3": Family("Qwen3ForCausalLM", ("attention_bias", *_WINDOWS), ("qk_norm",), _QWEN | {"head_dim": 128}),
    # For a model that fits none of the others. transformers refuses this name, and so cannot run it wrongly.
    "workbench": Family("WorkbenchForCausalLM", _FEATURES),
}
_QWENS = "qwen2", "qwen3"
_QWEN_FULL_LAYERS = 28

# Settings that change a model's arithmetic, and the values of each that are implemented.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "use_mrope": (False,),
    "dual_chunk_attention_config": (),
    "quantization_config": (),
}


def from_json(settings: Settings) -> Config:
    """The model that a config.json describes, its activation apart. Whatever would run wrongly is refused by name."""
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ValueError(f'model_type is {kind!r}; only "llama", "mistral", "qwen2" and "qwen3" are implemented')
    family = FAMILIES[kind]
    _refuse_unimplemented(settings, family)
    if missing := [name for name in SIZES if settings.get(name) is None]:
        raise ValueError(f"{', '.join(missing)} must be given")
    integer("num_hidden_layers", settings["num_hidden_layers"], 1, MAX_LAYERS)
    given = {**family.defaults, **settings}
    names = [each.name for each in dataclasses.fields(Config) if each.name not in (*_FEATURES, "rope_scaling")]
    fields = {name: given[name] for name in (*names, *family.options) if given.get(name) is not None}
    fields |= dict.fromkeys(family.always, True) | _rope(given)
    if kind in _QWENS:
        fields |= _qwen_windows(given)
    return Config(**fields)


def _refuse_unimplemented(settings: Settings, family: Family) -> None:
    spellings = [family.architecture], [family.architecture.replace("Llama", "LLaMA")]
    absent = {name: () for name in _WINDOWS if name not in family.options}
    for name, implemented in {"architectures": spellings, **_IMPLEMENTED, **absent}.items():
        if settings.get(name) is not None and settings[name] not in implemented:
            instead = f"only {implemented[0]!r} is implemented" if implemented else "this is not implemented"
            raise ValueError(f"{name} is {settings[name]!r}; {instead} for {settings['model_type']}")


def _rope(settings: Settings) -> Settings:
    # transformers 5 moved rope_theta and rope_scaling into rope_parameters, and the older name prevails.
    fields: Settings = {}
    for name in ("rope_parameters", "rope_scaling"):
        if not (rope := settings.get(name)):
            continue
        if not isinstance(rope, dict) or rope.get("partial_rotary_factor") not in (None, 1):
            raise ValueError(f"{name} is {rope!r}; only RoPE over whole heads is implemented")
        if "rope_theta" in rope:
            fields["rope_theta"] = rope["rope_theta"]
        scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        if kind == "linear":
            scaling.pop("original_max_position_embeddings", None)  # informative only
        elif kind != "llama3" and (kind != "default" or set(scaling) - {"rope_type", "type", "factor"}):
            raise ValueError(f'{name} is {rope!r}; only the "linear" and "llama3" kinds of scaling are implemented')
        fields["rope_scaling"] = None if kind == "default" else scaling
    return fields


def _qwen_windows(settings: Settings) -> Settings:
    """Qwen has a switch for the window, and leaves the first `max_window_layers` layers without it."""
    is_on = flag("use_sliding_window", settings.get("use_sliding_window") or False)
    window, kinds = settings["sliding_window"] if is_on else None, settings.get("layer_types")
    layers = settings["num_hidden_layers"]
    if kinds is None and window is not None:
        full = integer("max_window_layers", settings.get("max_window_layers", _QWEN_FULL_LAYERS))
        kinds = [FULL if layer < full else SLIDING for layer in range(layers)]
    if kinds == [FULL] * layers:
        window = kinds = None
    return {"sliding_window": window, "layer_types": None if kinds == [SLIDING] * layers and window else kinds}


def choose(config: Config, preferred: str | None, excluded: Set[str]) -> str:
    """The first family that transformers would open the model as, from the `preferred` one on."""
    used = {name for name in _FEATURES if getattr(config, name)}
    if config.hidden_size % config.num_attention_heads:
        excluded = excluded | {"llama"}  # whose configuration refuses this even where head_dim is given
    candidates = [preferred, *FAMILIES] if preferred else FAMILIES
    return next(each for each in candidates if _can_express(FAMILIES[each], used) and each not in excluded)


def to_json(config: Config, kind: str) -> Settings:
    """In the spelling that transformers 4 and 5 both read."""
    family = FAMILIES[kind]
    fields = dataclasses.asdict(config)
    settings = {name: value for name, value in fields.items() if name not in _FEATURES or name in family.options}
    if kind in _QWENS:
        kinds = [SLIDING if config.window(layer) else FULL for layer in range(config.num_hidden_layers)]
        full = kinds.index(SLIDING) if SLIDING in kinds else len(kinds)
        settings |= {"use_sliding_window": SLIDING in kinds, "layer_types": kinds, "max_window_layers": full}
    return {"architectures": [family.architecture], "model_type": kind, **settings}


def _can_express(family: Family, features: set[str]) -> bool:
    return set(family.always) <= features <= {*family.always, *family.options}
