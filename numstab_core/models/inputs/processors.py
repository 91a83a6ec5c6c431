"""The files beside a model's weights that prepare its inputs and read its outputs."""

import copy
import json
from functools import cached_property
from pathlib import Path
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources.screening import read_settings, read_unscreened, screened_copy

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_BYTE_TOKENIZERS = (b"ByT5Tokenizer", b"CanineTokenizer", b"PerceiverTokenizer")


class Processors:
    """A model's config, tokenizer, image processor and feature extractor. Its task and its inputs use them.

    Each is loaded when it is first needed. A model that was passed as a module has no folder, and so has none.
    """

    def __init__(self, config: Any = None, folder: Path | None = None, label: str = "") -> None:
        self.config = config
        self.folder = folder
        self.label = label  # what messages call the model

    def settings(self, name: str) -> Any:
        """A JSON file's content, or None if there is no such file."""
        return read_unscreened(self.folder, name) if self.folder else None

    def _load(self, auto_class: Any) -> Any:
        assert self.folder
        with screened_copy(self.folder) as folder:
            return auto_class.from_pretrained(folder, config=self.config, trust_remote_code=False)

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or None if the folder has no files for one."""
        if not (self.folder and has_tokenizer(self.folder)):
            return None
        from transformers import AutoTokenizer

        tokenizer = self._load(AutoTokenizer)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.chat_template = tokenizer.chat_template or self.joint_settings.get("chat_template")
        tokenizer.clean_up_tokenization_spaces = False  # decoded text is shown as it was written
        return tokenizer

    @cached_property
    def published_tokenizer(self) -> Any:
        """The tokenizer, splitting text as its tokenizer.json says, which is how the model was trained.

        transformers 5 builds some from their class instead, and so drops SmolLM2's splitting of digits.
        """
        description = self.settings("tokenizer.json") if hasattr(self.tokenizer, "backend_tokenizer") else None
        if description is None:
            return self.tokenizer
        from tokenizers import Tokenizer

        published, tokenizer = Tokenizer.from_str(json.dumps(description)), copy.deepcopy(self.tokenizer)
        tokenizer.backend_tokenizer.normalizer = published.normalizer
        tokenizer.backend_tokenizer.pre_tokenizer = published.pre_tokenizer
        return tokenizer

    @cached_property
    def image_processor(self) -> Any:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        if self.config.model_type != "timm_wrapper":  # which has these settings in its config
            self._check_has_preprocessor("an image", "a tensor")
        return self._load(AutoImageProcessor)

    @cached_property
    def joint_settings(self) -> dict[str, Any]:
        """The screened settings of the processor that joins the tokenizer and the image processor."""
        if self.folder is None:
            return {}
        of_pictures, template, own = (
            read_settings(self.folder, name) or {}
            for name in ("preprocessor_config.json", "chat_template.json", "processor_config.json")
        )
        return {"processor_class": of_pictures.get("processor_class"), **template, **own}

    @property
    def picture_token_id(self) -> int | None:
        """The token that stands for a piece of a picture in the model's text, if it has one."""
        return picture_token_id(self.config)

    @cached_property
    def feature_extractor(self) -> Any:
        from transformers import AutoFeatureExtractor

        self._check_has_preprocessor("a sound", "arrays")
        return self._load(AutoFeatureExtractor)

    def _check_has_preprocessor(self, what: str, instead: str) -> None:
        if not (self.settings("preprocessor_config.json") or self.settings("processor_config.json")):
            raise NumstabError(f"There is no preprocessor_config.json to prepare {what} by. Add it, or give {instead}.")


def picture_token_id(config: Any) -> int | None:
    ids = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
    return next((token_id for token_id in ids if token_id is not None), None)


def has_tokenizer(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    needs_no_vocabulary = config.is_file() and any(name in config.read_bytes() for name in _BYTE_TOKENIZERS)
    return needs_no_vocabulary or any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)
