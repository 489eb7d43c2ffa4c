import pytest


@pytest.fixture
def cuda(gpu):
    if gpu == "cpu":
        pytest.skip("the CPU cannot stand in for CUDA's streams or allocator")
    return gpu
