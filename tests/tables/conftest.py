import pytest

from tests.tables.engine_model import PaperEngine


@pytest.fixture
def engine():
    """Two requests, at 100 and at 20 tokens."""
    engine = PaperEngine()
    engine.admit("a")
    engine.admit("b")
    engine.step(a=100, b=20)
    return engine
