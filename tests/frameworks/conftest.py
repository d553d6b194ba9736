import pytest
import scripted_model
from stub_model import StubModel


@pytest.fixture(scope="session")
def stub_url():
    return scripted_model.start_server(StubModel)


@pytest.fixture
def model(monkeypatch, stub_url):
    """The stub model that every framework in this process calls, with tracing disabled."""
    monkeypatch.setenv("OPENAI_BASE_URL", stub_url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    StubModel.requests.clear()
    StubModel.replies.clear()
    return StubModel
