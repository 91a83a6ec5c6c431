"""Takes the built-in pictures out of a model's inputs, for an analysis of its language model alone."""

from dataclasses import replace

from numstab_core.base.errors import NumstabError
from numstab_core.models.inputs.multimodal.picture_sizes import has_pictures_and_text
from numstab_core.models.inputs.pretrained_inputs import inputs_for, reads_pictures_in_text
from numstab_core.models.sources.loaded_model import LoadedModel, batches_of
from numstab_core.models.tasks.matching import MatchingTask

GGUF_HAS_NO_VISION = "A GGUF file holds only the language model"


def text_only(model: LoadedModel, reason: str) -> LoadedModel:
    """A vision-language model with only its built-in texts. Any model that has no pictures comes back as it is.

    Raises NumstabError, which starts with the `reason`, if the pictures are the user's own, or the model needs them.
    """
    if not any(map(has_pictures_and_text, model.batches)):
        return model
    if isinstance(model.task, MatchingTask):
        raise NumstabError(f"{reason}, and {model.label} cannot run without pictures.")
    if model.input_options is None or model.task.processors.picture_token_id is None:
        return model
    options = replace(model.input_options, with_built_in_pictures=False)
    if options.is_ready_made or options.data or options.image or not reads_pictures_in_text(model.module):
        raise NumstabError(f"{reason}, and these inputs have pictures. Give texts alone.")
    inputs = inputs_for(model.module, model.task.processors, model.input_style, options)
    return replace(model.described_by(inputs), batches=batches_of(inputs.batches), input_options=options)
