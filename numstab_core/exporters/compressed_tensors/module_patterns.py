"""Names a model's layers for a config's `targets` and `ignore`, so that both transformers and vLLM find them.

A layer has several names. The files may have an older one than transformers, and each runtime and each head wraps the
model in other modules: `model.language_model.layers.0` is `language_model.model.layers.0` in vLLM. So each layer gets
one pattern that matches all of its names. A list of plain names would make transformers warn of each unused one.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

# Any projection of any stacked expert. transformers looks for a pattern with "experts" in it.
ANY_EXPERT = r"re:.*\.experts\..*"

_WRAPPERS = ("model", "language_model", "bert")  # vLLM has "bert" round a RoBERTa classifier too
_RENAMED_BY_VLLM = {".attention.self.": ".attention.output."}  # BERT's query, key and value


def module_patterns(stored_names: Mapping[str, str], base_prefix: str) -> dict[str, str]:
    """The pattern for each module, given the name that the files have for each, and the base model's prefix.

    Modules that only their wrappers tell apart keep their plain names.
    """
    wrappers = "|".join(map(re.escape, dict.fromkeys(filter(None, (base_prefix, *_WRAPPERS)))))
    any_wrappers = rf"(({wrappers})\.)*"
    aliases = {name: _aliases((stored, name), any_wrappers) for name, stored in stored_names.items()}
    modules_by_alias = Counter(alias for names in aliases.values() for alias in names)

    patterns = {}
    for name, names in aliases.items():
        if any(modules_by_alias[alias] > 1 for alias in names):
            patterns[name] = name
        else:
            patterns[name] = f"re:{any_wrappers}({'|'.join(map(re.escape, names))})$"
    return patterns


def _aliases(names: Iterable[str], any_wrappers: str) -> list[str]:
    """A module's names and vLLM's forms of them, each without the wrappers that it starts with."""
    aliases = [re.sub(f"^{any_wrappers}", "", name) for name in names]
    for part, renamed in _RENAMED_BY_VLLM.items():
        aliases += [alias.replace(part, renamed) for alias in aliases]
    return list(dict.fromkeys(aliases))
