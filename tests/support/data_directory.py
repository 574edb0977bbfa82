"""Creates an index without starting a server."""

from firsthop.index.context import Index
from firsthop.index.settings import Settings
from tests.conftest import get_database_url


def create_index(data_directory):
    """Create an empty index in `data_directory`, and return that directory."""
    Index(Settings(data=data_directory, database=get_database_url(data_directory))).db.close()
    return data_directory
