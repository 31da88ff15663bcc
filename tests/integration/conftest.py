from tests.support.s3_server import bucket as bucket
from tests.support.s3_server import s3_server as s3_server
