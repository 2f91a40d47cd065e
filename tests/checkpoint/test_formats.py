"""PyTorch's pickles, nanoGPT's and llm.c's files. torch 2.13 wrote those in golden/pickles."""

import pickle
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gpt2_jax.checkpoint.pickles import read_pickle
from tests.checkpoint.common import REPORTS, assert_refused, assert_same_model, load
from tests.checkpoints import copy_of, update_json
from tests.conftest import GOLDEN

PICKLED, LLMC, PICKLES = REPORTS / "pickled-bin", REPORTS / "llmc-model", GOLDEN / "pickles"
LEGACY = PICKLES / "pytorch_model-legacy.bin"


def rewrite(path, change, target=None, compression=zipfile.ZIP_STORED):
    """Puts `change` of the archive's pickle in its place."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(target or path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name.endswith("data.pkl") else data)


@pytest.fixture
def weights(tmp_path):
    return copy_of(PICKLED, tmp_path) / "pytorch_model.bin"


@pytest.mark.parametrize("name", ["views.pt", "views-legacy.pt"])
def test_views_and_dtypes(name):
    base = np.arange(24, dtype=np.float32).reshape(4, 6)
    expected = {"whole": base, "columns": base[1:, 2:5], "transposed": base.T, "parameter": base * 2, "mask": base > 5}
    expected |= {"half": base.astype(np.float16), "brain": base.astype(jnp.bfloat16)}
    expected |= {"scalar": np.float32(-1e4), "empty": np.zeros((0, 3), np.float32)}
    with (PICKLES / name).open("rb") as file:
        got = {name: tensor.read() for name, tensor in read_pickle(file).tensors.items()}
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), got, expected)


def test_the_older_format_and_shards(weights):
    """Each shard keeps one block under its name, and gives the other the name of a head that is skipped."""
    for layer in (0, 1):
        rename = lambda data, layer=layer: data.replace(b"transformer.h.%d" % layer, b"classifier.xxxx")  # noqa: E731
        rewrite(weights, rename, weights.with_name(f"shard-{layer}.bin"))
    weights.write_bytes(LEGACY.read_bytes())
    assert_same_model(load(weights), load(PICKLED))
    weights.unlink()
    update_json(weights.with_suffix(".bin.index.json"), weight_map={"a": "shard-0.bin", "b": "shard-1.bin"})
    assert_same_model(load(weights.parent), load(PICKLED))


@pytest.mark.parametrize("protocol", [0, 2, 4])
@pytest.mark.parametrize("zipped", [False, True])
def test_a_pickle_that_asks_for_code_is_refused_and_nothing_runs(weights, protocol, zipped):
    class Touches:
        def __reduce__(self):
            return open, (str(weights.with_name("ran")), "w")

    data = pickle.dumps({"model": Touches()}, protocol)
    rewrite(weights, lambda _: data) if zipped else weights.write_bytes(data)
    assert_refused(weights.parent, ValueError, "it asks for '_?io.open', and only tensors")
    assert not weights.with_name("ran").exists()


# The first tensor has offset 0, shape (285, 24) and strides (24, 1), in a storage of 6,840 numbers.
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"QK\x00", b"QK\x01", "point outside"),
        (b"QK\x00", b"QJ\xff\xff\xff\xff", "point outside"),
        (b"M\x1d\x01K\x18\x86", b"M\x1e\x01K\x18\x86", "point outside"),
        (b"K\x18K\x01\x86", b"K\x19K\x01\x86", "point outside"),
        (b"K\x18K\x01\x86", b"J\xe8\xff\xff\xffK\x01\x86", "point outside"),
        (b"M\xb8\x1a", b"M\xb9\x1a", "'data/0' is shorter"),
        (b"q\x00", b"r\xff\xff\xff\x7f", "LONG_BINPUT"),
    ],
    ids=["offset", "negative offset", "shape", "stride", "negative stride", "storage", "memo"],
)
def test_numbers_that_point_outside_the_file(weights, old, new, message):
    rewrite(weights, lambda data: data.replace(old, new, 1))
    assert_refused(weights, ValueError, f"pytorch_model.bin: .*{message}")


@pytest.mark.parametrize(
    "source", [PICKLED / "pytorch_model.bin", LEGACY, LLMC / "model_00000100.bin"], ids=["zip", "legacy", "llm.c"]
)
@pytest.mark.parametrize("kept", [0, 20, 2000, -100])
def test_a_file_that_is_cut_short(weights, source, kept):
    weights.write_bytes(source.read_bytes()[:kept])
    assert_refused(weights, ValueError, "pytorch_model.bin: it is cut short")


def test_a_git_lfs_pointer_and_a_compressed_archive(weights):
    rewrite(weights, lambda data: data, compression=zipfile.ZIP_DEFLATED)
    assert_refused(weights.parent, ValueError, "compressed")
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(weights.parent, ValueError, "Git LFS pointer")


def test_llmc_in_bfloat16(tmp_path):
    path = copy_of(LLMC, tmp_path) / "model_00000100.bin"
    header, values = np.fromfile(path, np.int32, 256), np.fromfile(path, np.float32, offset=1024)
    header[1] = 5
    (half := path.with_name("model_00000200.bin")).write_bytes(header.tobytes() + values.astype(jnp.bfloat16).tobytes())
    assert_same_model(
        load(half), jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16).astype(x.dtype), load(path))
    )
    assert_refused(path.parent, ValueError, "has 2 models.*pass one's file")
    header[1] = 4
    path.write_bytes(header.tobytes())
    assert_refused(path, ValueError, "version 4 of llm.c's format")
