"""opensearch-py, which replaces its host with those that it sniffs. Arguments: URL INDEX FILE."""

import json
import sys
from pathlib import Path

from opensearchpy import OpenSearch, helpers

url, index, path = sys.argv[1:]
documents = map(json.loads, Path(path).read_bytes().splitlines())
client = OpenSearch(url, sniff_on_start=True, sniff_timeout=120, timeout=120, http_compress=True)
helpers.bulk(client, documents, index=index, chunk_size=50)
