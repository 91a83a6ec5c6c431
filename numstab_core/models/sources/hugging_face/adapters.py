"""Puts a PEFT adapter on its base model, unmerged, as from_pretrained does."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.models.auto import modeling_auto

from numstab_core.base.errors import MissingFileError, NumstabError
from numstab_core.base.extras import check_versions, import_extra
from numstab_core.files.sources.screening import read_settings, read_unscreened
from numstab_core.models.sources.hugging_face.stored_weights import read_weights

CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_CLASSES_BY_TASK_TYPE: dict[str, Any] = {
    "CAUSAL_LM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_CLS": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QUESTION_ANS": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "FEATURE_EXTRACTION": modeling_auto.MODEL_MAPPING_NAMES,
}
_HEAD_WEIGHTS = ("classifier.weight", "score.weight", "classifier.out_proj.weight")


@dataclass(frozen=True)
class Adapter:
    """A folder with a PEFT adapter. Each of its files is read when it is first needed."""

    folder: Path
    label: str

    def __post_init__(self) -> None:
        check_versions("Opening a PEFT adapter", "peft", "transformers")

    @cached_property
    def settings(self) -> dict[str, Any]:
        return dict(read_settings(self.folder, CONFIG))

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The adapter's tensors, by the names that they have in the model."""
        for file_name in _WEIGHT_FILES:
            file = self.folder / file_name
            if file.is_file():
                return {_name_in_the_model(name): tensor for name, tensor in read_weights(file).items()}
        raise MissingFileError(f"{self.label} has an {CONFIG}, but no {_WEIGHT_FILES[0]}.", names=_WEIGHT_FILES)

    @property
    def base(self) -> str:
        """The base model's id or path. Screening would drop it as a path, so open it by `ModelSource.locate_base`."""
        base = read_unscreened(self.folder, CONFIG).get("base_model_name_or_path")
        if not isinstance(base, str) or not base:
            raise NumstabError(f"{self.label} is an adapter, but its {CONFIG} has no base_model_name_or_path.")
        return base

    @cached_property
    def config(self) -> Any:
        """PEFT's config. Raises NumstabError for a kind of adapter that cannot simply be put on its base."""
        peft = import_extra("peft", "peft", f"The adapter {self.label}")
        initialisation = self.settings.get("init_lora_weights")
        if isinstance(initialisation, str) and initialisation not in ("gaussian", "eva"):
            raise NumstabError(
                f"{self.label} was initialised with {initialisation}, which changes the base model's weights too. "
                "Merge it into its base, and open the merged model."
            )
        config = peft.get_peft_config(self.settings)
        if config.is_prompt_learning:
            raise NumstabError(
                f"{self.label} is a prompt-tuning adapter, which numstab cannot load. "
                "Load it yourself, and pass it to ns.trace."
            )
        return config

    def adapt_config(self, config: Any) -> None:
        """Give the base's config the class and the number of labels that the adapter was trained with."""
        class_names = _CLASSES_BY_TASK_TYPE.get(self.config.task_type, {}).get(config.model_type)
        if class_names:
            config.architectures = [class_names] if isinstance(class_names, str) else list(class_names)
        head = next((name for name in _HEAD_WEIGHTS if name in self.weights), None)
        if head:
            config.num_labels = len(self.weights[head])

    def put_on(self, model: Any, missing: list[str]) -> list[str]:
        """Load the adapter into the model. Returns those of the base's `missing` weights that it does not bring."""
        report = model.load_adapter(peft_config=self.config, adapter_state_dict=dict(self.weights))
        unmatched = sorted(report.unexpected_keys) or sorted(report.missing_keys)
        if unmatched:
            raise NumstabError(f"{self.label} does not fit {self.base}: only one of them has {unmatched[0]}.")
        model.eval()
        return [name for name in missing if name not in self.weights]


def _name_in_the_model(saved_name: str) -> str:
    name = saved_name.removeprefix("base_model.model.")
    if name.endswith("lora_magnitude_vector"):  # PEFT saves DoRA's magnitudes without the last part of their name
        return f"{name}.weight"
    return name
