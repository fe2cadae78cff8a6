import pytest

from tests.pooling.models import load, write_old_layout, write_transformer


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    """Its context takes texts that are too long for one step."""
    folder = write_transformer(
        tmp_path_factory.mktemp("bert"), "bert", max_position_embeddings=1300
    )
    return write_old_layout(folder, ["mean_tokens"], "Normalize", max_seq_length=1200)


@pytest.fixture(scope="session")
def reranker_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    return write_transformer(folder, "bert", "AutoModelForSequenceClassification")


@pytest.fixture(scope="session")
def decoder_folder(tmp_path_factory):
    folder = write_transformer(tmp_path_factory.mktemp("decoder"), "mistral")
    return write_old_layout(folder, ["lasttoken"], "Normalize", max_seq_length=1200)


@pytest.fixture(scope="session")
def bert(bert_folder):
    with load(bert_folder) as llm:
        yield llm


@pytest.fixture(scope="session")
def reranker(reranker_folder):
    with load(reranker_folder) as llm:
        yield llm


@pytest.fixture(scope="session")
def decoder(decoder_folder):
    with load(decoder_folder) as llm:
        yield llm
