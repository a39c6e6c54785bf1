import pytest

from tests.apps.review.desk import Desk
from tests.product import gated_recipe
from tests.tiny import TOPICS


@pytest.fixture
def desk(released, capsys):
    gated_recipe(released, {"serve.capture": True})
    desk = Desk(released, capsys)
    desk.hold_to(labels=tuple(TOPICS))
    return desk
