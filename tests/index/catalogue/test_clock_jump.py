"""Recovery of the catalogue after the server's clock was ahead."""

import pytest

from firsthop import CatalogueReader, Problem, Reason
from firsthop.core.limits import DAY
from firsthop.index.catalogue.builds import publish_catalogue
from tests.support.system import wait_until


@pytest.mark.parametrize("day_count", [2, 400])
def test_resign_recovers_catalogue_dated_ahead(serve, open_index, clock, cli, day_count):
    server = serve()
    clock.advance(day_count * DAY)
    publish_catalogue(open_index(server.data))
    with CatalogueReader() as reader:
        with pytest.raises(Problem) as error_info:
            reader.read(server.url)
        assert error_info.value.reason == Reason.AHEAD
        wait_until(lambda: "catalogue resign" in server.log.read_text())
        cli("catalogue", "resign", "--data", server.data)
        assert list(reader.read(server.url).entries) == []
