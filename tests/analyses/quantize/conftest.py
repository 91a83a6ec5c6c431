import pytest
import transformers

from tests.models import tiny


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Its folder, and the model. Every preset's groups divide its rows."""
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.08}
    return folder, tiny.saved(folder, transformers.LlamaForCausalLM, **tiny.FOR_TEXT | sizes)
