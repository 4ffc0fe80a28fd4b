"""Matrix Market files, as programs write them and as people save them."""

import bz2
import gzip
import io
import os
import tracemalloc

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal
from tolerance import assert_near

from quax_sparse import BCOO, read_matrix_market, write_matrix_market
from quax_sparse._functions.matrix_market import text

BANNER = "%%MatrixMarket matrix coordinate real general\n"
TEXT = BANNER + "% A comment\n2 3 3\n1 1 1.5\n2 3 -250\n1 2 0\n"
DENSE = [[1.5, 0, 0], [0, 0, -250]]
SHARED = ["494_bus", "west0067", "west0479", "young1c", "ash219", "lp_afiro", "karate"]


@pytest.fixture(params=["one block", "tiny blocks"])
def read(tmp_path, request, monkeypatch):
    if request.param != "one block":
        monkeypatch.setattr(text, "_BLOCK", 8)

    def read(content, **options):
        path = tmp_path / "matrix.mtx"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_matrix_market(path, **options)

    return read


SAVED_AS = {
    "plain": TEXT,
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "upper case": TEXT.upper(),
    "lower case": TEXT.lower(),
    "blank lines": "\n" + TEXT.replace("\n", "\n \n\n"),
    "no last newline": TEXT.rstrip(),
    "tabs and indents": TEXT.replace(" ", "\t ").replace("\n", " \n  "),
    "comments anywhere": "% top\n" + TEXT.replace("1.5\n", "1.5 % d\n% 1 1 9\n"),
    "fortran": TEXT.replace("-250", "-2.5D+02").replace("1.5", "+.15E1"),
    "typeset": TEXT.replace("-", "\u2212").replace("1 1", "1\u00a01"),
    "ctrl-z": TEXT + "\x1a",
    "three-digit exponents": TEXT.replace("1.5", "1.5E+000").replace("2 0", "2 0e999"),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "latin-1": TEXT.replace("comment", "caf\u00e9").encode("latin-1"),
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_as_people_save_it(read, form):
    a = read(SAVED_AS[form])
    assert_array_equal(a.todense(), DENSE)
    assert (a.nse, a.dtype) == (3, np.float32)


@pytest.mark.parametrize(
    ("kind", "body", "want"),
    [
        ("coordinate real symmetric", "2 2 2\n1 1 1\n2 1 3", [[1, 3], [3, 0]]),
        ("coordinate real symmetric", "2 2 1\n1 2 3", [[0, 3], [3, 0]]),
        ("coordinate integer skew-symmetric", "2 2 1\n2 1 3", [[0, -3], [3, 0]]),
        ("coordinate complex hermitian", "2 2 1\n2 1 1 2", [[0, 1 - 2j], [1 + 2j, 0]]),
        ("coordinate pattern general", "1 2 1\n1 2", [[0, 1]]),
        ("coordinate real general", "1 2 2\n1 2 1\n1 2 2", [[0, 3]]),
        ("coordinate real general", "1 2 2\n1 1 NaN\n1 2 -Inf", [[np.nan, -np.inf]]),
        ("coordinate real general", "1 2 0", [[0, 0]]),
        ("array real general", "2 2\n1\n2\n0\n4", [[1, 0], [2, 4]]),
        ("array real symmetric", "2 2\n1\n2\n3", [[1, 2], [2, 3]]),
        ("array integer general", "1 2\n0\n3", [[0, 3]]),
        ("array complex hermitian", "2 2\n1 0\n2 1\n0 0", [[1, 2 - 1j], [2 + 1j, 0]]),
        (
            "array real skew-symmetric",
            "3 3\n1\n2\n3",
            [[0, -1, -2], [1, 0, -3], [2, 3, 0]],
        ),
        ("array real skew-symmetric", "2 2\n2", [[0, -2], [2, 0]]),
    ],
)
def test_kinds_of_matrix(read, kind, body, want):
    assert_array_equal(read(f"%%MatrixMarket matrix {kind}\n{body}").todense(), want)


MALFORMED = {
    "banner, such as": "1 1 1\n1 1 2\n",
    "'tensor' in place of": TEXT.replace("matrix ", "tensor "),
    "Line 3 is '2 3', where": TEXT.replace("2 3 3", "2 3"),
    "The file ends": BANNER,
    "Line 4 is '1 1 1,5'": TEXT.replace("1.5", "1,5"),
    "Line 4 is '1 1 1.5 7'": TEXT.replace("1.5", "1.5 7"),
    "Line 4 is '1 1.5'": TEXT.replace("1 1.5", "1.5"),
    "Line 4 .* an integer": TEXT.replace("real", "integer"),
    "Line 7 is '0 2 0'.* from 1 to 2": TEXT.replace("1 2 0", "\n0 2 0"),
    "Line 5 is '2 4 -250'": TEXT.replace("2 3 -", "2 4 -"),
    "claims 2 entries, but it holds 3": TEXT.replace("2 3 3", "2 3 2"),
    "claims 999,999,999,999 entries": TEXT.replace("2 3 3", "2 3 999999999999"),
    "claims 1,000,000,000,000 entries": BANNER.replace("coordinate", "array")
    + "1000000 1000000\n1\n",
    "int32": TEXT.replace("2 3 3", "2 99999999999 3"),
    "is square": TEXT.replace("general", "symmetric"),
    r"both \(1, 2\) and \(2, 1\)": BANNER.replace("general", "symmetric")
    + "2 2 2\n1 2 5\n2 1 5\n",
    "non-zero diagonal": BANNER.replace("general", "skew-symmetric") + "2 2 1\n1 1 5\n",
    "does not fit in float32": TEXT.replace("1.5", "1e99"),
    "Line 4 .* not fit in float64": TEXT.replace("1.5", "1e400"),
    "Line 5 .* not fit in float64": TEXT.replace("250", "9" * 400),
    "Line 6 .* not fit in float64": TEXT.replace("1.5", "inf")[:-2] + "1D+0309",
    "Line 4 is '1 1 1e'": TEXT.replace("1.5", "1e"),
    "Line 5 is '2 3-250'": TEXT.replace("3 -", "3-"),
    "claims 0 entries": TEXT.replace("2 3 3", "2 3 0"),
    "claims 4 entries, but it holds 3": TEXT.replace("2 3 3", "2 3 4"),
    "claims 3 entries, but it holds 2": "%%MatrixMarket matrix array real symmetric\n"
    "2 2\n1\n2\n",
    "not unsigned": "%%MatrixMarket matrix coordinate unsigned-integer skew-symmetric\n"
    "2 2 1\n2 1 5\n",
    "an archive": b"PK\x03\x04" + TEXT.encode(),
    "damaged or cut short": gzip.compress(TEXT.encode())[:-9],
}


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_files_are_refused(read, message):
    with pytest.raises(ValueError, match=f"Cannot read .*matrix.mtx: .*{message}"):
        read(MALFORMED[message])


def test_limit_on_entries(read):
    assert read(TEXT, max_entries=3).nse == 3
    with pytest.raises(ValueError, match="limit is 2.*`max_entries`"):
        read(TEXT, max_entries=2)


@pytest.mark.parametrize(
    ("size", "filler", "message"),
    [
        (1, b"1 1 1\n", "claims 1 entries"),
        (500_000_000, b"1 1 1\n", "the limit is 100,000,000"),
        (1, b"111111", "more text"),
        (1, b"%" * 5999 + b"\n", "more text"),
    ],
    ids=["entries", "claimed entries", "one line", "comments"],
)
def test_gigabytes_in_a_small_file(tmp_path, size, filler, message):
    megabytes = gzip.compress(filler * (3_000_000 // len(filler)))
    start = gzip.compress(f"{BANNER}1 1 {size}\n".encode())
    (path := tmp_path / "a.mtx.gz").write_bytes(start + megabytes * 1000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            read_matrix_market(path)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_endless_blank_lines_before_the_banner(tmp_path):
    (path := tmp_path / "a.mtx.gz").write_bytes(gzip.compress(b"\n" * 2**20) * 1000)
    with pytest.raises(ValueError, match="more text"):
        read_matrix_market(path)


def test_long_file(tmp_path, rng):
    """It spans many blocks."""
    matrix = scipy.sparse.coo_array(
        (rng.normal(size=200_000), rng.integers(999, size=(2, 200_000)))
    )
    scipy.io.mmwrite(content := io.BytesIO(), matrix)
    lines = content.getvalue().splitlines(keepends=True)
    lines.insert(100, b"\n% A comment\n")
    (path := tmp_path / "a.mtx").write_bytes(b"".join(lines))
    assert_array_equal(read_matrix_market(path).todense(), np.float32(matrix.toarray()))
    for bad in ["1 1000 1", "1 1 1,5"]:
        path.write_bytes(b"".join([*lines[:-9], f"{bad}\n".encode(), *lines[-8:]]))
        with pytest.raises(ValueError, match=f"Line {len(lines) - 7} is '{bad}'"):
            read_matrix_market(path)
    path.write_bytes(gzip.compress(b"".join(lines), 1)[:-9])
    with pytest.raises(ValueError, match="damaged or cut short"):
        read_matrix_market(path)


def test_huge_shape_costs_nothing(read):
    a = read(BANNER + "2000000000 2000000000 1\n2000000000 1 4\n").plan()
    assert_array_equal(a.indices, [[1_999_999_999, 0]])


@pytest.mark.parametrize("name", ["a.mtx", "a", "a.mtx.gz", "a.mtx.bz2"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.int32, bool])
def test_round_trip(tmp_path, rng, name, dtype):
    dense = (rng.normal(size=(5, 4)) * 1e3 * (rng.random((5, 4)) < 0.4)).astype(dtype)
    write_matrix_market(tmp_path / name, BCOO.from_dense(dense, nse=20))
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert_array_equal(
        read_matrix_market(tmp_path / name, dtype=dtype).todense(), dense
    )
    if name != "a":
        theirs = scipy.io.mmread(tmp_path / name, spmatrix=False)
        assert_array_equal(theirs.toarray().astype(dtype), dense)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.int32])
def test_empty_matrix_keeps_its_dtype(tmp_path, dtype):
    write_matrix_market(tmp_path / "a.mtx", BCOO.from_dense(np.zeros((2, 3), dtype)))
    a = read_matrix_market(tmp_path / "a.mtx")
    assert (a.shape, a.dtype, a.nse) == ((2, 3), dtype, 0)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_again_keeps_the_mode(tmp_path, mode):
    (path := tmp_path / "a.mtx").write_text(TEXT)
    path.chmod(mode)
    before = path.stat().st_mode
    write_matrix_market(path, BCOO.from_dense(np.eye(2)))
    assert (path.stat().st_mode, read_matrix_market(path).nse) == (before, 2)


def test_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "a.mtx").write_text(TEXT)
    with pytest.raises(ValueError, match="holds matrices"):
        write_matrix_market(path, BCOO.from_dense(np.ones(3)))
    assert path.read_text() == TEXT


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(path := tmp_path / "a.mtx")
    with pytest.raises(OSError, match="no regular file"):
        write_matrix_market(path, BCOO.from_dense(np.eye(2)))
    assert path.is_fifo()


@pytest.mark.parametrize("name", SHARED)
def test_suitesparse_matrices_match_scipy(repository, rng, name):
    path = repository.parent / "shared" / "matrices" / f"{name}.mtx"
    if not path.exists():
        pytest.skip("the SuiteSparse matrices are not beside this checkout")
    a, matrix = read_matrix_market(path), scipy.io.mmread(path, spmatrix=False)
    assert a.nse == a.plan().nse == matrix.nnz
    assert_array_equal(a.to_scipy().toarray(), matrix.toarray().astype(a.dtype))
    x = rng.normal(size=a.shape[1]).astype(np.float32)
    scale = abs(matrix) @ abs(x)
    for kind in (a, a.plan()):
        assert_near((kind @ x) / scale, (matrix @ x) / scale, of_largest=1e-6)
