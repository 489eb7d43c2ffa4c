from hybridkv_checks.pytest_plugin import CacheConformance


class TestMyOffloader(CacheConformance):
    connector = "my_offloader:MyOffloader"
    model = "toy:gemma3"
    extra_config = {"cpu_bytes_to_use": 64 << 20}  # noqa: RUF012
