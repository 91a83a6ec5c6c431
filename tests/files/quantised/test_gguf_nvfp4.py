import gguf
import numpy as np

from tests.files.reading import read


def test_the_outer_scale_multiplies_what_the_library_decodes(tmp_path):
    kind = gguf.GGMLQuantizationType.NVFP4
    blocks = np.random.default_rng(0).integers(0, 0x7F, (3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_tensor("blk.0.ffn_up.weight", blocks, raw_dtype=kind)
    writer.add_tensor("blk.0.ffn_up.scale", np.float32([2**-13]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    tensors, skipped = read(path)
    assert (list(tensors), skipped) == (["blk.0.ffn_up.weight"], {})
    np.testing.assert_array_equal(tensors["blk.0.ffn_up.weight"], gguf.dequantize(blocks, kind) * 2**-13)
