"""Matrix Market files, as programs write them and as people save them."""

import bz2
import gzip

import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_array_equal
from tolerance import assert_near

from quax_sparse import BCOO, read_matrix_market, write_matrix_market

BANNER = "%%MatrixMarket matrix coordinate real general\n"
TEXT = BANNER + "% A comment\n2 3 3\n1 1 1.5\n2 3 -250\n1 2 0\n"
DENSE = [[1.5, 0, 0], [0, 0, -250]]
SHARED = ["494_bus", "west0067", "west0479", "young1c", "ash219", "lp_afiro", "karate"]


@pytest.fixture
def read(tmp_path):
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
    "damaged or cut short": gzip.compress(TEXT.encode())[:-9],
}


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_files_are_refused(read, message):
    with pytest.raises(ValueError, match=f"Cannot read .*matrix.mtx: .*{message}"):
        read(MALFORMED[message])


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


def test_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "a.mtx").write_text(TEXT)
    with pytest.raises(ValueError, match="holds matrices"):
        write_matrix_market(path, BCOO.from_dense(np.ones(3)))
    assert path.read_text() == TEXT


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
