import pytest

from shop import service, trained_shop


@pytest.fixture(scope="session")
def shop(hub, tmp_path_factory):
    return trained_shop(tmp_path_factory.mktemp("shop"), hub)


@pytest.fixture(scope="session")
def running_service(shop):
    source = ("--source", shop.parent / "data/table.csv", "--refresh", "0.5")
    with service("models:/capsight@champion", *source, cwd=shop) as client:
        yield client


@pytest.fixture
def client(running_service, shop):
    yield running_service
    for path in shop.glob("corrections*.csv"):
        path.unlink()
