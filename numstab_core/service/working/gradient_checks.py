"""The gradient check, on the tensors that its form names."""

from torch import Tensor

from numstab_core.analyses.gradcheck import inputs
from numstab_core.analyses.gradcheck.check import check_gradients
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.files.sources.checkpoint import arrays_in
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer
from numstab_core.service.requests import (
    CheckpointTensor,
    GradcheckRequest,
    RandomTensor,
    TensorInput,
    TypedTensor,
    UploadedTensor,
)
from numstab_core.service.working.sources import open_source_spec


def check_gradient(request: GradcheckRequest, access: Access, progress: Progress) -> Answer:
    def load_field(label: str, spec: TensorInput) -> Tensor:
        """Load a tensor, and name its field of the form in any error."""
        try:
            return _load_tensor(spec, access, progress)
        except NumstabError as error:
            raise NumstabError(f"{label}: {error}") from error

    input_tensors = {name: load_field(f"Input {name}", spec) for name, spec in request.inputs.items()}
    gradients: dict[str, str | Tensor] = {}
    for name, spec in request.gradients.items():
        if not isinstance(spec, TypedTensor):
            gradients[name] = load_field(f"Gradient of {name}", spec)
        elif spec.text:
            gradients[name] = spec.text
        else:
            raise NumstabError(f"Gradient of {name}: Type an expression, or choose autograd's.")
    upstream = load_field("Upstream gradient", UploadedTensor(request.upstream)) if request.upstream else None
    report = check_gradients(
        request.expression, input_tensors, gradients, upstream=upstream, progress=progress, **vars(request.settings)
    )
    return Answer(request, request.expression, gradients=report)


def _load_tensor(spec: TensorInput, access: Access, progress: Progress) -> Tensor:
    match spec:
        case RandomTensor():
            return inputs.random_tensor(spec.shape, spec.distribution, spec.scale, spec.seed)
        case TypedTensor():
            return inputs.typed_tensor(spec.text)
        case UploadedTensor():
            if spec.upload is None:
                raise NumstabError("No file has been uploaded for it.")
            return inputs.chosen_tensor(arrays_in(access.paths(spec.upload)), spec.name, spec.upload.label)
        case CheckpointTensor():
            if spec.subject is None or not spec.name:
                raise NumstabError("No tensor is chosen. Open a file on the home page first.")
            source = open_source_spec(spec.subject, access, progress).sources[spec.variant]
            return inputs.chosen_tensor(source.checkpoints[-1].tensors, spec.name, spec.variant)
