import pytest

from raylora import AdapterError, ConfigError
from raylora.adapters.sources import AdapterSources
from raylora.storage.paths import StoragePath
from raylora.storage.stores import pyarrow_uri
from raylora.storage.uris import model_name


@pytest.mark.parametrize(
    ("scheme", "host"), [("azure", "blob"), ("azure", "dfs"), ("abfss", "dfs")]
)
def test_rays_azure_uris_become_the_one_that_pyarrow_reads(scheme, host):
    uri = f"{scheme}://box@account.{host}.core.windows.net/a%20b?sig=x"
    assert pyarrow_uri(uri) == "abfss://box@account.dfs.core.windows.net/a%20b?sig=x"


def test_an_azure_uri_without_its_account_is_shown_the_form():
    with pytest.raises(ConfigError, match="azure://container@account"):
        StoragePath.parse("azure://box/rows.csv")
    with pytest.raises(AdapterError, match="azure://container@account"):
        AdapterSources().read("azure://box/alice")


def test_gcs_gets_a_retry_limit_unless_it_has_its_own():
    assert pyarrow_uri("gs://b/a") == "gs://b/a?retry_limit_seconds=45"
    assert pyarrow_uri("gs://b/a?retry_limit_seconds=600") == "gs://b/a?retry_limit_seconds=600"


def test_a_snapshot_is_named_by_its_repository():
    assert model_name(f"/cache/models--org--re-po/snapshots/{'a' * 40}") == "org/re-po"
    assert model_name("/data/model") == "/data/model"
