"""Views of an array inside a kernel."""

import numpy as np
import pytest
from numba import cuda

from workbench.launch import In, Out, Shared, kernel

pytestmark = pytest.mark.compiler


@kernel(lints={"local-memory": "deny"})
def views(x: In[np.int32], rows: int, columns: int, out: Out[np.int32], pool: Shared[np.int32]):
    out[0] = x.reshape(rows, columns)[1, 2]
    out[1] = x.reshape((2, -1, 3))[1, 1, 2] + x.ravel()[7] + np.ravel(x)[-1]
    out[2] = x[1].reshape(3, 2)[2, 0] + x.max()
    pool.reshape(2, 2)[1, 0] = 5
    scratch = cuda.local.array(4, np.int32)
    scratch.reshape(2, 2)[1, 1] = 6
    out[3] = pool[2] + scratch[3]


X = np.arange(24, dtype=np.int32).reshape(4, 6)


@pytest.mark.parametrize("shape", [(3, 8), (-1, 4), (2, -1)])
def test_reshape_and_ravel_give_what_numpy_does(shape, device):
    out = np.zeros(4, np.int32)
    views.launch(X, *shape, out, 4, grid=1, block=1, device=device)
    assert out.tolist() == [X.reshape(shape)[1, 2], 17 + 7 + 23, 10 + 23, 5 + 6]


@pytest.mark.parametrize("shape", [(5, 5), (2, 4), (-1, 5), (-1, -1), (0, -1)])
def test_a_wrong_size_is_an_error_with_its_line(shape, device):
    with pytest.raises(ValueError, match=r"as many elements as the array.*\n.*x\.reshape\(rows, columns\)"):
        views.launch(X, *shape, np.zeros(4, np.int32), 4, grid=1, block=1, device=device)
