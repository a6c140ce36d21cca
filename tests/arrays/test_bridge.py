import numpy as np
import pytest
import torch

import fpconv
from tests.checkpoints import assert_equal

X = torch.tensor([[1.5, -2.0, 0.25], [3.0, 0.0, 96.0]])


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "float32", "int64"]
)
def test_both_ways_without_a_copy(name):
    tensor = X.to(getattr(torch, name)).T
    array = fpconv.to_numpy(tensor)
    assert array.dtype.name == name and array.ctypes.data == tensor.data_ptr()
    assert array.astype("f8").tolist() == tensor.double().tolist()
    back = fpconv.to_torch(array)
    assert back.data_ptr() == tensor.data_ptr()
    assert_equal(back, tensor)


def test_grad_dtype_and_awkward_arrays():
    array = fpconv.to_numpy(X.bfloat16().requires_grad_(), dtype=np.float32)
    np.testing.assert_array_equal(array, X.numpy(), strict=True)
    assert fpconv.to_numpy(torch.tensor(2.0).bfloat16()).shape == ()
    assert fpconv.to_torch(array.astype(">f4")[::-1]).tolist() == X.flip(0).tolist()
    with pytest.raises(fpconv.UsageError, match="to_dense"):
        fpconv.to_numpy(X.to_sparse())


def test_numpy_support_is_scoped():
    tensor = X.bfloat16()
    with fpconv.numpy_support():
        np.testing.assert_array_equal(tensor.numpy(), X.numpy(), strict=True)
        np.testing.assert_array_equal(np.asarray(tensor), X.numpy(), strict=True)
        assert np.asarray(tensor, dtype=np.float64).dtype == np.float64
        assert X.half().numpy().dtype == np.float16 and (tensor * 2).dtype == torch.bfloat16
        assert_equal(fpconv.cast(tensor, "fp16"), X.half())
        with fpconv.numpy_support(fpconv.bfloat16):
            assert tensor.numpy().dtype == fpconv.bfloat16
    with pytest.raises(TypeError, match="BFloat16"):
        tensor.numpy()
